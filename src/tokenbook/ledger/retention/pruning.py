"""Replaces old calls with summaries.

A summary is one row that holds the sums of calls which no report can tell apart. Every query works
on it unchanged, because it counts as that many calls.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from functools import cache, cached_property, lru_cache, partial
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import astuple, replace
from xxhash import xxh3_64_hexdigest

from tokenbook.ledger.query import NOT_SUMMARIES, Query
from tokenbook.ledger.records import RecordStore, RelatedRows
from tokenbook.ledger.retention.tombstones import (
    TombstoneIndex,
    pack_tombstones,
    repeated_ids,
    tombstones_for,
)
from tokenbook.ledger.rows import records_of
from tokenbook.model.call import (
    FIELD_DIMENSIONS,
    FIRST_RESULT,
    TAG_PREFIX,
    TOKEN_FIELDS,
    Call,
    Charge,
)
from tokenbook.model.merge import Pricer, Row, merge
from tokenbook.model.periods import SLOT_MS, now_ms
from tokenbook.model.usage import SETTLED
from tokenbook.providers.bills import SKEW_MS, UNTIMED_MS, billing_day

if TYPE_CHECKING:
    from tokenbook.ledger.bodies import BodyStore

BATCH_ROWS = 2000
# In one file, each batch rewrites pages all over the indexes of random ids. Larger ones cost less.
_LOCAL_BATCHES = 5
# Replaces a value that was forgotten. Null would mean that the call never had one.
PRUNED = "(pruned)"
# Keeps a summary's tombstones, and so its line in an export, small.
MAX_CALLS_PER_SUMMARY = 2000

# Takes a provider, account, API and model, and returns every prompt size at which that model's
# rates have ever changed.
Thresholds = Callable[[str, str, str, str], Iterable[int]]

_PRICING_FIELDS = ("asked_model", "region", "completion_window", "mode", "cost_note")
_KEPT = (*FIELD_DIMENSIONS, *_PRICING_FIELDS, "retold", "released")
_AMOUNTS = ("cost_nanos", "list_nanos", "likely_nanos")
_SUMMED = (*TOKEN_FIELDS, "latency_ms", "first_token_ms", *_AMOUNTS)
_kept, _summed = attrgetter(*_KEPT), attrgetter(*_SUMMED)
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_shape = attrgetter("model", "kind", "rate", "source", "no_charge_reason")
# A summary has these fields of its first call, and otherwise starts as a blank one.
_COPIED = {*_KEPT, *_SUMMED, "time_ms", "recorded_ms", "price_time_ms", "tags", "charges"}
_BLANK = astuple(Call("", 0, 0, "", "", api="", endpoint="", revision=FIRST_RESULT))
_copied_or_blank = itemgetter(
    *(n + len(_BLANK) * (name not in _COPIED) for n, name in enumerate(Call.__struct_fields__))
)


def can_be_summarized(call: Call) -> bool:
    """Return False for rows that are still needed.

    A pending call awaits its result, a live prompt cache may be extended, and a settled batch job
    hides the requests that poll it.
    """
    is_live = call.expires_ms is not None and call.expires_ms > now_ms()
    return call.usage_status not in ("pending", SETTLED) and not is_live


def forget_dimensions(call: Call, dimensions: Collection[str]) -> Call:
    """Replace the call's user, session or tags with PRUNED, as `dimensions` says."""
    if not dimensions:
        return call
    tags = {name: PRUNED if TAG_PREFIX + name in dimensions else v for name, v in call.tags.items()}
    named = {name: PRUNED for name in dimensions if getattr(call, name, None)}
    return replace(call, tags=tags, **named)


def _summary_key(call: Call) -> object:
    """Return a key that is equal for calls that can share a summary without changing any total."""
    return (
        # Calls near midnight stay separate, because `reconcile` moves them between days one by one.
        call.id if _is_near_midnight(call) else call.time_ms // SLOT_MS,
        _kept(call),
        _kept_note(call),
        tuple(sorted(call.tags.items())),
        tuple([value is None for value in (*_summed(call), call.price_time_ms)]),
        tuple([(_shape(line), line.cost_nanos is None) for line in call.charges]),
    )


def _bands(call: Call, thresholds: Thresholds) -> tuple[int, ...]:
    """Return each line's prompt band, which `explain` and `reconcile` group by."""
    offer = call.provider, call.account or "", call.api
    return tuple(
        sum(line.context_tokens > edge for edge in thresholds(*offer, line.model))
        for line in call.charges
        if line.model
    )


def _kept_note(call: Call) -> str | None:
    """Drop the note of a rejected call, which names amounts and people and explains no cost."""
    return None if call.usage_status == "none" else call.usage_note


@lru_cache(maxsize=1024)
def _day_of(provider: str, slot: int) -> object:
    return billing_day(provider, slot * SLOT_MS)


def _is_near_midnight(call: Call) -> bool:
    if call.weight > 1:
        return False
    margin = UNTIMED_MS if call.latency_ms is None else SKEW_MS
    start, end = call.time_ms - margin, call.time_ms + (call.latency_ms or 0) + margin
    end = min(end, start + 48 * SLOT_MS)
    return _day_of(call.provider, start // SLOT_MS) != _day_of(call.provider, end // SLOT_MS)


def _summarize(rows: list[Row], repeated: Collection[str]) -> Call:
    first, sums = rows[0].call, {}
    weight, assumed = first.weight, first.assumed_nanos
    if len(rows) > 1:
        calls = [row.call for row in rows]
        first, sums = min(calls, key=attrgetter("time_ms")), _sums(calls)
        weight, assumed = sum([c.weight for c in calls]), sum([c.assumed_nanos for c in calls])
    marks = pack_tombstones(tombstones_for(rows, repeated))
    identity = _encode_sorted((first.user, first.session, first.tags))
    return replace(
        Call(*_copied_or_blank(astuple(first) + _BLANK)),
        id=f"{first.time_ms:011x}s{xxh3_64_hexdigest(marks + identity)}",
        usage_note=_kept_note(first),
        held_nanos=assumed + (sums.get("cost_nanos", first.cost_nanos) or 0) if assumed else None,
        summarizes=weight,
        marks=marks,
        **sums,
    )


def _sums(calls: list[Call]) -> dict[str, Any]:
    """Return the fields of a summary that depend on all of its calls."""
    columns = zip(_SUMMED, zip(*map(_summed, calls), strict=True), strict=True)
    sums: dict[str, Any] = {name: sum(values) for name, values in columns if values[0] is not None}
    lines = zip(*[call.charges for call in calls], strict=True)
    sums["charges"] = tuple(map(_sum_lines, lines))
    sums["recorded_ms"] = max([call.recorded_ms for call in calls])
    return sums


def _sum_lines(alike: tuple[Charge, ...]) -> Charge:
    first = alike[0]
    nanos = sum(line.cost_nanos or 0 for line in alike)
    return replace(
        first,
        quantity=sum(line.quantity for line in alike),
        # All the prompts are in the same band, so any one of their sizes will do.
        context_tokens=max(line.context_tokens for line in alike),
        cost_nanos=None if first.cost_nanos is None else nanos,
    )


class Plan(msgspec.Struct, gc=False):
    """What pruning does to one batch of rows."""

    # The batch and the rows that are related to it, and their crowded response ids.
    rows: dict[str, Row]
    crowded: set[str]
    pruned_ids: list[str]
    summaries: list[Row]
    # Whether no row outside the batch is related to it.
    stands_alone: bool = False
    # The process that read the rows, and the data version that it saw.
    read_by: tuple[int, int | None] = (0, None)


class Summarizer:
    """Decides which rows become which summaries. It writes nothing, so workers can run it."""

    def __init__(self, price: Pricer, thresholds: Thresholds) -> None:
        self._price, self._find_thresholds = price, thresholds

    def __reduce__(self) -> tuple[object, ...]:
        return Summarizer, (self._price, self._find_thresholds)

    @cached_property
    def _thresholds(self) -> Thresholds:
        return cache(self._find_thresholds)

    def plans(
        self, end_ms: int, forget: Collection[str], size: int, store: RecordStore, query: Query
    ) -> Iterator[Plan]:
        """Each batch is prepared with no lock held, which gives `serve` a chance to write."""
        last = None
        while True:
            with store.reading():
                version, batch = store.data_version(), list(store.rows(query, last, size))
                if not batch:
                    return
                related, last = store.rows_around(batch), batch[-1].call
            stands_alone = len(related.rows) == len(batch) and not related.crowded
            plan = self.plan(related, end_ms, forget)
            yield replace(plan, stands_alone=stands_alone, read_by=(os.getpid(), version))

    def plan(self, related: RelatedRows, end_ms: int, forget: Collection[str]) -> Plan:
        rows = self.prunable(related, lambda row: row.call.time_ms < end_ms)
        ids = [row.call.id for row in rows]
        return Plan(related.rows, set(related.crowded), ids, self.summarize(rows, forget))

    def summarize(self, rows: Iterable[Row], forget: Collection[str]) -> list[Row]:
        if forget:
            rows = (Row(forget_dimensions(row.call, forget), row.records) for row in rows)
        # Many calls are the only one of their user and slot, and need no closer look.
        similar: defaultdict[object, list[Row]] = defaultdict(list)
        for row in (reduced := list(rows)):
            call = row.call
            similar[call.time_ms // SLOT_MS, call.user, call.session, call.model].append(row)
        repeated = repeated_ids(reduced)
        return [
            Row(_summarize(alike, repeated))
            for own in similar.values()
            for alike in (self._split(own) if len(own) > 1 else (own,))
        ]

    def _split(self, rows: list[Row]) -> list[list[Row]]:
        """Divide rows into the groups that become one summary each."""
        groups: list[list[Row]] = []
        numbers: dict[object, int] = {}
        filling: dict[int, tuple[list[Row], int]] = {}  # The open group, and the room left in it.
        for row in rows:
            call = row.call
            key = _summary_key(call), _bands(call, self._thresholds)
            number = numbers.setdefault(key, len(numbers))  # The key is slow to hash.
            group, room = filling.get(number) or ([], 0)
            if room < call.weight:
                group, room = [], MAX_CALLS_PER_SUMMARY
                groups.append(group)
            group.append(row)
            filling[number] = group, room - call.weight
        return groups

    def prunable(self, related: RelatedRows, is_wanted: Callable[[Row], bool]) -> list[Row]:
        """Return the wanted rows that can become summaries.

        A row has to stay if the remaining rows would merge differently without it, or if a ledger
        that imports them would mistake one of them for it.
        """
        going: list[Row] = []
        staying: list[Row] = []
        for row in related.rows.values():
            (going if is_wanted(row) and can_be_summarized(row.call) else staying).append(row)
        if not staying:
            return going
        shared = {row.call.response_id for row in staying}
        sharing = [row for row in going if row.call.response_id in shared]
        known = TombstoneIndex(tombstones_for(sharing, repeated_ids(sharing)))
        merged = merge(records_of(staying), self._price, related.crowded)
        calls = {row.call.id: row.call for row in merged}
        affected = [
            row
            for row in staying
            if calls.get(row.call.id) != row.call
            or any(map(known.was_pruned, (row.call, *row.records)))
        ]
        needed = {tie for record in records_of(affected) for tie in _ties(record)}
        return [row for row in going if all(needed.isdisjoint(_ties(r)) for r in records_of([row]))]


class Pruner(Summarizer):
    """Replaces rows of a store with summaries, and deletes their stored prompts."""

    def __init__(self, store: RecordStore, bodies: "BodyStore", thresholds: Thresholds) -> None:
        super().__init__(store.price, thresholds)
        self.store, self.bodies = store, bodies

    def prune(
        self,
        period: Query,
        forget: Collection[str],
        map_spans: Callable[..., Generator[Plan, None, None]],
    ) -> None:
        """Summarize the period's calls. Each batch is atomic, so it is safe to run this again.

        `map_spans` is that of `ledger.parallel`, which imports this package.
        """
        # Existing summaries change only if there is something to forget.
        query = replace(period, where=() if forget else (NOT_SUMMARIES,))
        store, end_ms, pruned_until_ms = self.store, query.span_ms[1], -1
        size = BATCH_ROWS * (1 if store.is_shared else _LOCAL_BATCHES)
        write = store.replace_rows if forget else store.replace_with_summaries
        first_version, job = store.data_version(), partial(self.plans, end_ms, forget, size)

        def is_current(plan: Plan) -> bool:
            if (version := store.data_version()) is None:
                return False
            if plan.read_by[0] == os.getpid():
                return plan.read_by[1] == version
            # A worker reads ahead, so the batches before this one must not have affected it.
            is_later = min([row.call.time_ms for row in plan.rows.values()]) > pruned_until_ms
            return version == first_version and plan.stands_alone and is_later

        def checked(plan: Plan) -> Plan:
            now = store.related_rows(records_of(plan.rows.values()))
            is_same = now.rows == plan.rows and set(now.crowded) == plan.crowded
            return plan if is_same else self.plan(now, end_ms, forget)

        with store.in_bulk(), closing(map_spans(store, query, job, Plan, True, size)) as plans:
            for early in plans:
                with store.writing():
                    plan = early if is_current(early) else checked(early)
                    rows = [plan.rows[each] for each in plan.pruned_ids]
                    self.bodies.erase(record.id for record in records_of(rows))
                    write(rows, plan.summaries)
                pruned_until_ms = max([pruned_until_ms, *(row.call.time_ms for row in rows)])


def _ties(record: Call) -> set[str]:
    """The ids through which a record affects other rows."""
    return set(filter(None, (record.response_id, record.span_id, record.parent_span_id)))
