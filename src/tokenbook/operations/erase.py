"""Takes one user's name out of the home folder, and keeps the totals. It can be run again."""

import shutil
from collections.abc import Iterator
from contextlib import closing

import msgspec

from tokenbook.access.store import KEYS_FILE
from tokenbook.alerts.state import purge_alerts
from tokenbook.budgets.counters import open_counters
from tokenbook.core.erasure import ERASED, Erasure
from tokenbook.core.errors import InputError, LedgerError
from tokenbook.core.merge import Row
from tokenbook.core.periods import now_ms
from tokenbook.core.settings_file import SETTINGS_FILE
from tokenbook.core.summaries import PRUNED, summaries_of, without
from tokenbook.core.usage import SETTLED
from tokenbook.ledger.blanking import blank_journals
from tokenbook.ledger.bodies import Bodies
from tokenbook.ledger.ledger import catch_up
from tokenbook.ledger.rows import records_of
from tokenbook.operations.bodies import erase_bodies
from tokenbook.operations.books import Books
from tokenbook.operations.prune import BATCH_ROWS, free_to_go
from tokenbook.operations.savings import CACHE_FOLDER


class Found(msgspec.Struct):
    calls: int = 0
    not_priced: int = 0
    cost_nanos: int = 0
    in_flight: int = 0
    # The calls of others that have the name in a tag or a session.
    mentions: int = 0
    # The names of the tags whose values stay on the user's summaries.
    kept_tags: set[str] = set()
    # The files that people write, and that have the name.
    own_files: list[str] = []


def erase(books: Books, name: str, forget: list[str], apply: bool) -> Found:
    if not name or name in (ERASED, PRUNED):
        raise InputError(f"{name!r} is not a user. `tokenbook report --by user` lists them.")
    erasure, store, found = Erasure(name, now_ms()), books.store, Found()
    for rows in _batches(books, erasure):
        for row in rows:
            _count(found, erasure, row, forget)
        if apply:
            with store.writing():
                _replace(books, rows, erasure, forget)
    if apply:
        try:
            _sweep(books, erasure)
        except OSError as error:
            raise LedgerError(
                f"{error.filename} may still hold the name: {error.strerror}. Run this again."
            ) from error
    for file in (books.home / SETTINGS_FILE, books.home / KEYS_FILE):
        if file.exists() and erasure.is_in(file.read_text("utf-8")):
            found.own_files.append(str(file))
    return found


def _batches(books: Books, erasure: Erasure) -> Iterator[list[Row]]:
    last = None
    while rows := books.store.rows_mentioning(erasure.fragment, last, BATCH_ROWS):
        last = rows[-1].call
        if touched := list(filter(erasure.touches, rows)):
            yield touched


def _count(found: Found, erasure: Erasure, row: Row, forget: list[str]) -> None:
    call = row.call
    if not erasure.owns(row):
        found.mentions += call.weight
    elif call.usage_status != SETTLED:
        found.calls += call.weight
        found.not_priced += call.weight * (call.cost_status != "priced")
        found.in_flight += bool(call.writer)
        found.cost_nanos += call.cost_nanos or 0
        tags = without(erasure.cleared(call), forget).tags
        found.kept_tags.update(name for name, v in tags.items() if v not in (ERASED, PRUNED))


def _replace(books: Books, found: list[Row], erasure: Erasure, forget: list[str]) -> None:
    """The user's calls become summaries. Others' calls, and unfinished ones, stay calls."""
    rows, ids = books.store.rows_touched_by(records_of(found)), {row.call.id for row in found}
    going = free_to_go(books, rows.values(), lambda r: r.call.id in ids and erasure.owns(r))
    ids.difference_update(row.call.id for row in going)
    staying = [row for call_id, row in rows.items() if call_id in ids]
    erase_bodies(books, [row.call.id for row in going + staying if erasure.owns(row)])
    cleared = (Row(without(erasure.cleared(row.call), forget), row.records) for row in going)
    new = [*summaries_of(cleared), *map(erasure.rewritten, staying)]
    books.store.replace_rows(going + staying, new)


def _sweep(books: Books, erasure: Erasure) -> None:
    """Everything that is derived from the calls, or holds them on their way in."""
    home, store, settings = books.home, books.store, books.prices.settings
    if erasure.is_distinctive:
        Bodies(home, settings.bodies).erase_where(erasure.is_in)
    catch_up(home, store)
    store.purge(erasure.name)
    # After the purge, which waits for every reader that could still see the name.
    blank_journals(home, store, erasure.is_in)
    if (home / CACHE_FOLDER).exists():
        shutil.rmtree(home / CACHE_FOLDER)
    with closing(open_counters(home, settings)) as counters:
        counters.purge(erasure.is_in)
    # An alert puts names in quotes, which tells the user 42 from an amount.
    quoted = repr(erasure.name)
    purge_alerts(home, settings, erasure.is_in if erasure.is_distinctive else lambda t: quoted in t)
