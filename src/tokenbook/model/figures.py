"""Builds one call's row from its records. Start with `build_row`.

A row takes its id, time and tags from its origin, which is the record of the request that created
the response. It takes its usage and cost from the record with the best figures. Each is a maximum
or a minimum under a total order, so the order of the records does not matter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.call import BILLED, DEFAULT_ACCOUNT, SUBSCRIPTION, Call
from tokenbook.model.evidence import Witness, is_tracker_log, size_of, total_tokens, witness_of
from tokenbook.model.usage import SETTLED

Pricer = Callable[[Call], Call]

_WORST_FIRST = ("none", "pending", "missing", "invalid", "partial", "final", "settled")
_MISSING = _WORST_FIRST.index("missing")
_PARTIAL = _WORST_FIRST.index("partial")
# Sorts after every HTTP status.
_NO_STATUS = 1000
_STILL_HELD = "the results were recorded under other tags, so the batch still counts at its hold"
# The pricing inputs that only the origin knows.
_PRICE_TERMS = ("price_time_ms", "completion_window", "mode")
_COST_FIELDS = (
    "cost_nanos", "cost_status", "cost_note", "charges", "billing", "list_nanos", "list_status",
    "likely_nanos",
)  # fmt: skip
_FROM_ORIGIN = (
    "id", "time_ms", "recorded_ms", "source", "api", "endpoint", "client", "key", "attempt",
    "feature", "user", "session", "tags", "request_id", "latency_ms", "first_token_ms",
    "creates", "held_nanos", "asked_model", "prefixes", "client_reported", "released", "output_cap",
    "proxy_call_id", "span_id", "parent_span_id", "variant", "stored_input", "shown_tokens",
    "token_hold", "host_url",
)  # fmt: skip
_NAMED_TAGS = ("feature", "user", "session")
# These automatic tags differ between the code that starts a batch and the code that reads it.
_PLACE_TAGS = ("code", "route", "test")


class Row(msgspec.Struct, frozen=True, gc=False):
    """A ledger row and its records. `records` is empty when the call is its own only record."""

    call: Call
    records: tuple[Call, ...] = ()


class Sightings(msgspec.Struct, gc=False):
    """The records of one call."""

    records: list[Call]
    # Records that only saw the call from outside a proxy or another span. They add only tags.
    outer: tuple[Call, ...] = ()


def build_row(call: Sightings, price: Pricer) -> Row:
    """`price` is called only for figures that were priced on other terms than the origin's."""
    row = _merge_row(call.records, price)
    if len(call.records) == 1 and not call.outer:
        return row
    merged, outer = row.call, sorted(call.outer, key=origin_order, reverse=True)
    origin, *others = row.records or (merged,)
    tagging = [record for record in others if _adds_tags(record, origin)]
    for record in outer:
        # A client adds tags only to its own key's calls, and a sum of several calls to none.
        is_trusted = not record.client_reported or record.key == merged.key
        if is_trusted and (not record.retold or size_of(record) == size_of(merged)):
            tagging.append(record)
    # The tags that the program gave come before those of a log or a span.
    for record in sorted(tagging, key=lambda each: each.retold):
        merged = _with_missing_tags(merged, record)
    return Row(merged, (origin, *others, *outer))


def _with_missing_tags(call: Call, other: Call) -> Call:
    named = {name: getattr(call, name) or getattr(other, name) for name in _NAMED_TAGS}
    return replace(call, tags=dict(sorted((other.tags | call.tags).items())), **named)


def provider_uncertainty(record: Call) -> int:
    """A request shows its host. A response alone, a log or a span may name the model's maker."""
    return 2 if record.retold else not record.endpoint


def origin_order(record: Call) -> tuple[Any, ...]:
    """The record that sorts first is the row's origin."""
    if record.client_reported:  # After the requests that we observed, and by the server's clock.
        return False, False, False, True, True, record.recorded_ms, record.id
    seen_afterwards = record.source in ("import", "record")
    undated = record.price_time_ms is None
    # A response with no request has the provider's clock, and none of the request's tags.
    lacks = record.retold, not record.creates, seen_afterwards, undated, not record.endpoint
    return *lacks, record.time_ms, record.id


def _figure_rank(record: Call) -> tuple[Any, ...]:
    status = _WORST_FIRST.index(record.usage_status)
    # A log may call an interrupted stream final, so it beats partial usage only with more tokens.
    trust = min(status, _PARTIAL) if record.retold else status
    # This ranks before `repriced`, which an earlier merge may have raised for the first record.
    success = -(record.status or _NO_STATUS)
    # Outside its results file, a batch response looks like one at the standard price.
    is_result = record.tier == "batch" and not record.creates
    amended = record.corrections, record.repriced
    # A tracker's row may have every count, or even the provider's own charge.
    is_exact = not record.assumption and is_tracker_log(record)
    is_charge = is_exact and record.stated_nanos is not None
    rank: tuple[Any, ...] = trust, is_charge, total_tokens(record), not record.retold, status
    rank += success, is_exact, is_result, amended, record.likely_nanos or 0
    if status < _MISSING:
        return 0, *rank
    if not record.client_reported:
        return 2, *rank
    # A client cannot take spend back. Observed figures outrank its reports, and among reports the
    # most expensive wins unless one was corrected.
    return 1, record.corrections, record.cost_nanos or 0, *rank


def best_figures(records: Sequence[Call]) -> Call:
    if len(records) == 1:
        return records[0]
    final = [r for r in records if r.client_reported and r.usage_status == "final" and not r.retold]
    if final:
        records = [r for r in records if not any(_is_copy(r, report) for report in final)]
    return max(records, key=_figure_rank)


def _is_copy(record: Call, report: Call) -> bool:
    """A span often omits cached tokens, and so costs more than the response that it describes."""
    agrees = record.key == report.key or record.model in (None, report.model)
    return record.retold and agrees and total_tokens(record) <= total_tokens(report)


def row_of(only: Call) -> Row:
    """Build the row of a call that has one record."""
    return Row(only) if only.account else Row(replace(only, account=DEFAULT_ACCOUNT), (only,))


def _merge_row(records: list[Call], price: Pricer) -> Row:
    if len(records) == 1:
        return row_of(records[0])
    records = sorted(records, key=origin_order)
    origin = records[0]
    best = best_figures(records)
    account = next((record.account for record in records if record.account), DEFAULT_ACCOUNT)
    if origin.held_nanos and best.usage_status == SETTLED and _payer(best) != _payer(origin):
        # The results count against another allowance, so they cannot replace this one's hold.
        return Row(replace(origin, account=account, usage_note=_STILL_HELD), tuple(records))
    adjusted = _with_latest_expiry(replace(best, **_price_terms(best, records)), records)
    if adjusted != best:
        # The repriced record is kept, so that a later merge does not price it at later rates.
        position = records.index(best)
        priced = price(replace(adjusted, account=account, key=origin.key))
        best = records[position] = with_cost_of(adjusted, priced)
        if best.client_reported and best_figures(records) is not best:
            return _merge_row(records, price)  # It was the most expensive only on its own terms.
    kept = {field: getattr(origin, field) for field in _FROM_ORIGIN} if best is not origin else {}
    if not best.response_id:
        kept["response_id"] = next(filter(None, (each.response_id for each in records)), None)
    if origin.latency_ms is None:  # It was imported, and a log or a span may have timed it.
        timed = (r for r in records if r.latency_ms is not None and _adds_tags(r, origin))
        if log := next(timed, None):
            kept |= {"latency_ms": log.latency_ms, "first_token_ms": log.first_token_ms}
    if best.retold and not origin.retold:
        kept |= {"status": origin.status, "error": origin.error}
    return Row(replace(best, account=account, **kept), tuple(records))


def _adds_tags(record: Call, origin: Call) -> bool:
    if witness_of(origin) is witness_of(record) is Witness.SPAN:
        return record.key == origin.key  # A framework's span knows more than the SDK's.
    # A log or a span knows things that its request does not show, such as a session.
    if is_tracker_log(record) or witness_of(record) is Witness.SPAN:
        return not record.client_reported or record.key == origin.key
    return witness_of(record) is Witness.LOG and witness_of(origin) is not Witness.LOG


def billing_rank(record: Call) -> tuple[object, ...]:
    """The record that sorts last decides whether its call is spend. In a tie, it is."""
    # A client cannot take back spend that another has seen.
    is_proven = record.billing_proven and not record.client_reported
    return not record.retold, is_proven, record.billing_changes, record.billing != SUBSCRIPTION


def billing_terms(record: Call, deciding: Call) -> dict[str, Any]:
    """The change, if any, with which a record must be priced again to agree with `deciding`."""
    if (record.billing == SUBSCRIPTION) == (deciding.billing == SUBSCRIPTION):
        return {}
    return {"billing": SUBSCRIPTION if deciding.billing == SUBSCRIPTION else BILLED}


def _payer(record: Call) -> tuple[object, ...]:
    tags = {name: value for name, value in record.tags.items() if name not in _PLACE_TAGS}
    return record.key, record.feature, record.user, record.session, tags


def _price_terms(best: Call, records: list[Call]) -> dict[str, Any]:
    """The fields with which the best figures must be priced. `records[0]` is the origin."""
    origin = records[0]
    terms = {field: getattr(origin, field) for field in _PRICE_TERMS}
    terms |= {"model": best.model or origin.model, "region": best.region or origin.region}
    terms["provider"] = min(records, key=provider_uncertainty).provider
    is_from_other_client = origin.client_reported and origin.key != best.key
    if best.retold and not (origin.retold or is_from_other_client):
        terms |= {"model": origin.model or best.model, "tier": origin.tier or best.tier}
        terms["key"] = origin.key
    return terms | billing_terms(best, max(records, key=billing_rank))


def _with_latest_expiry(cache: Call, records: list[Call]) -> Call:
    """Charge a cache's storage up to the expiry that the latest request about it gave."""
    ends = [(record.time_ms, record.id, record.expires_ms) for record in records]
    end = max((entry for entry in ends if entry[2]), default=(None,))[-1]
    if not end or not cache.expires_ms:
        return cache
    seconds = end // 1000 - cache.expires_ms // 1000
    charges = tuple(
        replace(charge, quantity=max(charge.quantity + charge.context_tokens * seconds, 0))
        if charge.kind == "storage"
        else charge
        for charge in cache.charges
    )
    return replace(cache, expires_ms=end, charges=charges)


def with_cost_of(record: Call, priced: Call) -> Call:
    cost = {field: getattr(priced, field) for field in _COST_FIELDS}
    return replace(record, repriced=record.repriced + 1, **cost)
