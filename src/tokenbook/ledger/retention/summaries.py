"""Replaces calls that no report can tell apart with one row that holds their sums."""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from tokenbook.ledger.retention.tombstones import pack_tombstones, tombstones_for
from tokenbook.model.call import (
    FIELD_DIMENSIONS,
    FIRST_RESULT,
    TAG_PREFIX,
    TOKEN_FIELDS,
    Call,
    Charge,
)
from tokenbook.model.merge import Row
from tokenbook.model.periods import HOUR_MS, SLOT_MS, now_ms
from tokenbook.model.usage import SETTLED
from tokenbook.providers.bills import SKEW_MS, UNTIMED_MS, billing_day

# In place of a value that was forgotten. Null would say that the call never had one.
PRUNED = "(pruned)"
# So that a summary's marks, and its line in an export, stay small.
MAX_CALLS_PER_SUMMARY = 2000

# The prompt sizes at which the price of a provider's, account's and API's model has ever changed.
Thresholds = Callable[[str, str, str, str], Iterable[int]]

_KEPT = (
    *FIELD_DIMENSIONS,
    "asked_model",
    "region",
    "completion_window",
    "mode",
    "cost_note",
    "retold",
)
_SUMMED = (*TOKEN_FIELDS, "latency_ms", "first_token_ms", "cost_nanos", "list_nanos")
_kept, _summed = attrgetter(*_KEPT), attrgetter(*_SUMMED)
_rivals = attrgetter("provider", "account", "model", "billing", "usage_status")
_shape = attrgetter("model", "kind", "rate", "source", "no_charge_reason")


def can_be_summarized(call: Call) -> bool:
    """A call must still take its result and a cache a new end. A settled job hides its polls."""
    return call.usage_status not in ("pending", SETTLED) and (call.expires_ms or 0) <= now_ms()


def forget_dimensions(call: Call, dimensions: Collection[str]) -> Call:
    """`dimensions` are the user, the session or tags."""
    if not dimensions:
        return call
    tags = {name: PRUNED if TAG_PREFIX + name in dimensions else v for name, v in call.tags.items()}
    named = {name: PRUNED for name in dimensions if getattr(call, name, None)}
    return replace(call, tags=tags, **named)


def build_summaries(rows: Collection[Row], thresholds: Thresholds) -> list[Row]:
    groups: dict[object, list[list[Row]]] = {}
    room: dict[object, int] = {}
    dearest = _dearest([row.call for row in rows])
    for row in rows:
        call, weight = row.call, row.call.weight
        key = _likeness(call), _bands(call, thresholds), call.id in dearest
        if room.get(key, 0) < weight:
            groups.setdefault(key, []).append([])
            room[key] = MAX_CALLS_PER_SUMMARY
        groups[key][-1].append(row)
        room[key] -= weight
    return [Row(_summary(alike)) for parts in groups.values() for alike in parts]


def _likeness(call: Call) -> object:
    """Equal for calls whose every total is that of their sum, counted so many times."""
    return (
        # `reconcile` moves such calls between days one by one.
        call.id if _is_near_midnight(call) else call.time_ms // SLOT_MS,
        _kept(call),
        _note(call),
        tuple(sorted(call.tags.items())),
        tuple([value is None for value in (*_summed(call), call.price_time_ms)]),
        tuple([(_shape(line), line.cost_nanos is None) for line in call.charges]),
    )


def _bands(call: Call, thresholds: Thresholds) -> tuple[int, ...]:
    """`explain` and `reconcile` part prompts by these, even where the rates are equal."""
    offer = call.provider, call.account or "", call.api
    return tuple(
        sum(line.context_tokens > edge for edge in thresholds(*offer, line.model))
        for line in call.charges
        if line.model
    )


def _dearest(calls: list[Call]) -> set[str]:
    """Those of each model and hour, by which `reconcile` judges what a cut call could have cost."""
    sizes = [((_rivals(c), c.time_ms // HOUR_MS), (c.cost_nanos or 0) // c.weight) for c in calls]
    most = dict(sorted(sizes, key=itemgetter(1)))
    return {c.id for c, (group, nanos) in zip(calls, sizes, strict=True) if nanos == most[group]}


def _note(call: Call) -> str | None:
    """That of a call which was turned down names amounts and people, and explains no cost."""
    return None if call.usage_status == "none" else call.usage_note


@lru_cache(maxsize=1024)
def _day_of(provider: str, slot: int) -> object:
    return billing_day(provider, slot * SLOT_MS)


def _is_near_midnight(call: Call) -> bool:
    if call.weight > 1:
        return False
    reach = UNTIMED_MS if call.latency_ms is None else SKEW_MS
    start, end = call.time_ms - reach, call.time_ms + (call.latency_ms or 0) + reach
    end = min(end, start + 48 * SLOT_MS)
    return _day_of(call.provider, start // SLOT_MS) != _day_of(call.provider, end // SLOT_MS)


def _summary(rows: list[Row]) -> Call:
    calls = [row.call for row in rows]
    first = min(calls, key=attrgetter("time_ms"))
    marks = pack_tombstones(mark for row in rows for mark in tombstones_for(row))
    fields: dict[str, Any] = dict(zip(_KEPT, _kept(first), strict=True))
    for name, values in zip(_SUMMED, zip(*map(_summed, calls), strict=True), strict=True):
        fields[name] = None if values[0] is None else sum(values)
    assumed = sum(call.assumed_nanos for call in calls)
    content = marks + msgspec.json.encode((first.user, first.session, first.tags), order="sorted")
    return Call(
        id=f"{first.time_ms:011x}s{xxh3_64_hexdigest(content)}",
        time_ms=first.time_ms,
        recorded_ms=max(call.recorded_ms for call in calls),
        price_time_ms=first.price_time_ms,
        endpoint="",
        tags=first.tags,
        usage_note=_note(first),
        charges=tuple(map(_line, zip(*(call.charges for call in calls), strict=True))),
        held_nanos=assumed + (fields["cost_nanos"] or 0) if assumed else None,
        revision=FIRST_RESULT,
        summarizes=sum(call.weight for call in calls),
        marks=marks,
        **fields,
    )


def _line(alike: tuple[Charge, ...]) -> Charge:
    first = alike[0]
    if len(alike) == 1:
        return first
    nanos = sum(line.cost_nanos or 0 for line in alike)
    return replace(
        first,
        quantity=sum(line.quantity for line in alike),
        # The lines share the band that any one of their prompts is in.
        context_tokens=max(line.context_tokens for line in alike),
        cost_nanos=None if first.cost_nanos is None else nanos,
    )
