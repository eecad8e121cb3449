"""Finds the earlier imports that a file may correct, whose calls would else count twice.

A call that keeps its id is corrected in place. This is about the others. A file that has changed
may be a correction, a rotated log or another log of the same period, and its calls cannot prove
which. So they are compared only to decide whether to ask. An import is replaced only if the user
says so, or if its own file still has every call: read with other options, or with other tags.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import msgspec

from tokenbook.ledger.imports import ImportEntry, ImportStore
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError, count_text
from tokenbook.model.evidence import is_tracker_log
from tokenbook.model.periods import MINUTE_MS

# More calls than this are not compared, which keeps memory bounded.
_MAX_COMPARED = 200_000
_MAX_NAMED = 10
_Way = Literal["minute", "counts", "rounded", "exact"]


class EarlierImport(msgspec.Struct):
    """An import of what may be the same file, and its calls that the file does not have."""

    id: str
    paths: list[str]
    lost_calls: int
    lost_nanos: int
    # The file seems to have those calls in another form.
    seems_corrected: bool
    is_replaced: bool


class ReadAgain(msgspec.Struct):
    """What an import read that earlier ones may have read too."""

    # The files that it read from their start, by the paths that its entry has.
    files: set[str] = set()
    # The imports that read one of those just as it is now, but with other options.
    imports: set[str] = set()
    # The imports whose part of a file it skipped.
    continued: set[str] = set()


def sole_imports_of(imports: Sequence[ImportEntry], paths: Collection[str | None]) -> set[str]:
    """Return the ids that `--replace` means, or raise InputError. None stands for a pipe."""
    own = [each for each in imports if not set(each.paths).isdisjoint(paths)]
    if own and Counter(path for each in own for path in each.paths) == Counter(set(paths)):
        return {each.id for each in own}
    problem = "cannot tell which import to replace" if own else "found no import from this path"
    listed = "".join(
        f"\n  {each.id}  {count_text(each.added + each.updated + each.duplicate)}"
        f"  {', '.join(each.paths[:3])}"
        for each in (own or imports)[-_MAX_NAMED:]
    )
    fix = "Pass --replace-import ID in its place, once for each import to replace:"
    raise InputError(
        f"--replace {problem}, so nothing was stored. {fix + listed if listed else 'Leave it out.'}"
    )


def unclear_correction(earlier: Sequence[EarlierImport]) -> InputError:
    listed = "".join(
        f"\n  {each.id}  {count_text(each.lost_calls)}  {', '.join(each.paths[:3])}"
        for each in earlier[-_MAX_NAMED:]
    )
    options = " ".join(f"--replace-import {each.id}" for each in earlier)
    return InputError(
        "Nothing was stored, because this may be a correction. It lacks these calls of an earlier "
        f"import, and has others in their place:{listed}\nTo replace them, import again with "
        f"{options}. To count both, pass --keep-earlier."
    )


def find_earlier_imports(
    ledger: ImportStore,
    target: ImportStore,
    entry: ImportEntry,
    again: ReadAgain,
    replaced: Collection[str],
) -> list[EarlierImport]:
    """`target` is the store that took the import. `replaced` has the ids that the user gave."""
    found = []
    for earlier in (each for each in ledger.imports() if each.id != entry.id):
        is_same_file = bool(earlier.paths) and again.files.issuperset(earlier.paths)
        ends = (earlier.first_ms, entry.first_ms), (earlier.last_ms, entry.last_ms)
        same_ends = [bool(one) and _minute(one) == _minute(other) for one, other in ends]
        is_same_period = all(same_ends) and earlier.id not in again.continued
        if not (is_same_file or is_same_period or earlier.id in replaced):
            continue
        calls = _Comparison()
        for record in _only_in(ledger, earlier.id, target, entry.id, calls):
            calls.add_lost(record)
        for record in _only_in(target, entry.id, ledger, earlier.id) if calls.compared else ():
            calls.add_new(record)
        is_reread = earlier.id in again.imports and len(earlier.paths) == 1
        is_certain = (
            is_same_file and calls.lost > 0 and (is_reread or calls.are_all_paired("exact"))
        )
        is_replaced = is_certain or earlier.id in replaced
        # Two logs may have calls at the same times, so the times alone show nothing.
        if is_related := is_same_file or calls.shared >= calls.lost:
            # A log that keeps only its latest calls would have moved both of its ends.
            is_redated = any(same_ends) and calls.shared > 0 and calls.are_mostly_paired("counts")
            seems_corrected = is_redated or calls.are_mostly_paired("minute")
        else:
            seems_corrected = calls.are_all_paired("rounded") and not calls.have_other_users()
        if is_replaced or is_related or seems_corrected:
            lost = calls.lost, calls.lost_nanos
            found.append(
                EarlierImport(earlier.id, earlier.paths, *lost, seems_corrected, is_replaced)
            )
    return found


class _Comparison:
    """Pairs the calls that a file lacks with its new ones. Another response id is another call."""

    def __init__(self) -> None:
        self.shared = self.lost = self.lost_nanos = self.compared = 0
        # The calls that have no pair yet, in each of the ways of `_keys`.
        self._unpaired: defaultdict[_Way, Counter[object]] = defaultdict(Counter)
        self._lost_users: set[str | None] = set()
        self._new_users: set[str | None] = set()

    def add_lost(self, record: Call) -> None:
        self.lost += 1
        self.lost_nanos += record.cost_nanos or 0
        if not record.response_id and self.compared < _MAX_COMPARED:
            self.compared += 1
            self._lost_users.add(record.user)
            for way, key in _keys(record).items():
                self._unpaired[way][key] += 1

    def add_new(self, record: Call) -> None:
        for way, key in () if record.response_id else _keys(record).items():
            if self._unpaired[way].get(key):
                self._unpaired[way][key] -= 1
                self._new_users.add(record.user)

    def are_mostly_paired(self, way: _Way) -> bool:
        return 2 * self._unpaired[way].total() < self.compared

    def are_all_paired(self, way: _Way) -> bool:
        return self.lost == self.compared and not self._unpaired[way].total()

    def have_other_users(self) -> bool:
        lost, new = self._lost_users - {None}, self._new_users - {None}
        return bool(lost and new) and lost.isdisjoint(new)


def _keys(record: Call) -> dict[_Way, object]:
    time_ms, counts = (
        record.price_time_ms,
        (record.model, record.input_tokens, record.output_tokens),
    )
    # Only a log's rows are rounded by a spreadsheet.
    own_id = None if is_tracker_log(record) else record.id
    return {
        "minute": _minute(time_ms) or counts,
        "counts": counts,
        "rounded": (_minute(time_ms), counts, own_id),
        "exact": (time_ms or record.id, counts),
    }


def _minute(time_ms: int | None) -> int | None:
    return time_ms and time_ms // MINUTE_MS


def _only_in(
    store: ImportStore,
    import_id: str,
    other_store: ImportStore,
    other_id: str,
    calls: _Comparison | None = None,
) -> Iterator[Call]:
    """Yield each call that one import saw and the other did not. `calls` counts the rest."""
    for page in store.claim_pages(import_id):
        ids = {claim.record_id for claim in page}
        ids -= _claimed(other_store, other_id, ids)
        # The other import may have seen the same call as another record.
        rows = other_store.rows_containing(ids).values() if ids else ()
        merged = [{record.id for record in row.records} for row in rows if row.records]
        seen = _claimed(other_store, other_id, set().union(*merged))
        ids = ids.difference(*(each for each in merged if each & seen))
        if calls:
            calls.shared += len(page) - len(ids)
        for row in store.rows_containing(ids).values() if ids else ():
            # A call that has other records is still there, and does not count twice.
            if len(row.records) < 2 and not row.call.summarizes:
                yield row.call


def _claimed(store: ImportStore, import_id: str, record_ids: set[str]) -> set[str]:
    claims = store.claims_on(list(record_ids)) if record_ids else {}
    return {record_id for record_id, imports in claims.items() if import_id in imports}
