"""One reply, one row: the pure function from records to rows.

Every choice is a maximum or a minimum under a total order, so the rows depend on the set of
records alone, not on the order that they came in or on how often.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.core.call import COST_FIELDS, DEFAULT_ACCOUNT, TOKEN_FIELDS, Call

Pricer = Callable[[Call], Call]

_WORST_FIRST = ("none", "pending", "missing", "invalid", "partial", "final", "settled")
# What only the request that caused the reply can tell of its price.
_PRICE_TERMS = ("price_time_ms", "completion_window", "mode")
# What a row takes from the request that caused the reply, whichever record has its figures.
# fmt: off
_FROM_ORIGIN = (
    "id", "time_ms", "recorded_ms", "source", "api", "endpoint", "client", "key", "attempt",
    "feature", "user", "session", "tags", "request_id", "latency_ms", "first_token_ms",
    "creates",
)
# fmt: on


class Row(msgspec.Struct, frozen=True, gc=False):
    call: Call
    # What it was merged from; empty when the call is its own only record.
    records: tuple[Call, ...] = ()


def merge(records: Iterable[Call], price: Pricer) -> list[Row]:
    """`price` is used only where the figures were priced for another moment than the request's."""
    latest: dict[str, Call] = {}
    for record in records:
        known = latest.get(record.id)
        if known is None or _supersedes(record, known):
            latest[record.id] = record

    by_reply: dict[object, list[Call]] = {}
    for record in latest.values():
        reply = (record.provider, record.response_id) if record.response_id else record.id
        by_reply.setdefault(reply, []).append(record)

    rows = []
    for group in by_reply.values():
        for same_reply in _split_replies(group) if len(group) > 1 else (group,):
            rows.append(_row(same_reply, price))
    return rows


def _supersedes(record: Call, known: Call) -> bool:
    if record.revision != known.revision:
        return record.revision > known.revision
    # A reprice outranks a replay, and of two replays the first one stands.
    return _replay_rank(record) > _replay_rank(known)


def _replay_rank(record: Call) -> tuple[int, int, bytes]:
    return record.repriced, -record.recorded_ms, msgspec.json.encode(record)


def _counts(record: Call) -> tuple[object, ...]:
    tokens = tuple(getattr(record, field) for field in TOKEN_FIELDS[:4])
    return (
        tokens
        if record.input_tokens is not None
        else tuple(c.context_tokens or c.quantity for c in record.charges)
    )


def _split_replies(group: list[Call]) -> Iterator[list[Call]]:
    """Records that share an id can still be different replies: by account, or by final counts."""
    by_account: dict[str, list[Call]] = {}
    for record in group:
        if record.account:
            by_account.setdefault(record.account, []).append(record)
    known = {account: list(records) for account, records in by_account.items()}
    for record in group:
        if not record.account:
            matches = [account for account, held in known.items() if _could_join(record, held)]
            account = matches[0] if len(matches) == 1 else DEFAULT_ACCOUNT
            by_account.setdefault(account, []).append(record)

    for records in by_account.values():
        by_counts: dict[object, list[Call]] = {}
        for record in records:
            counts = _counts(record) if record.usage_status == "final" else None
            by_counts.setdefault(counts, []).append(record)
        if len(by_counts.keys() - {None}) == 1:
            yield records
        else:
            yield from by_counts.values()


def _could_join(record: Call, held: list[Call]) -> bool:
    finals = {_counts(other) for other in held if other.usage_status == "final"}
    return record.usage_status != "final" or not finals or _counts(record) in finals


def _origin_order(record: Call) -> tuple[Any, ...]:
    seen_secondhand = record.source == "import"
    undated = record.price_time_ms is None
    return not record.creates, seen_secondhand, undated, record.time_ms, record.id


def _figure_rank(record: Call) -> tuple[int, int, int]:
    tokens_seen = (record.input_tokens or 0) + (record.output_tokens or 0)
    return _WORST_FIRST.index(record.usage_status), tokens_seen, record.repriced


def _row(records: list[Call], price: Pricer) -> Row:
    if len(records) == 1:
        (only,) = records
        return Row(only) if only.account else Row(replace(only, account=DEFAULT_ACCOUNT), (only,))
    records = sorted(records, key=_origin_order)
    origin = records[0]
    best = max(records, key=_figure_rank)
    account = next((record.account for record in records if record.account), DEFAULT_ACCOUNT)
    terms = {field: getattr(origin, field) for field in _PRICE_TERMS}
    terms |= {"model": best.model or origin.model, "region": best.region or origin.region}
    on_its_terms = _kept_until(replace(best, **terms), records)
    if on_its_terms != best:
        # Kept among the records, so that a later merge does not price it at later rates.
        position = records.index(best)
        priced = price(replace(on_its_terms, account=account, key=origin.key))
        best = records[position] = _with_cost_of(on_its_terms, priced)
    kept = {field: getattr(origin, field) for field in _FROM_ORIGIN} if best is not origin else {}
    return Row(replace(best, account=account, **kept), tuple(records))


def _kept_until(cache: Call, records: list[Call]) -> Call:
    """A cache's storage, up to the end that the latest request about it gave."""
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


def _with_cost_of(record: Call, priced: Call) -> Call:
    cost = {field: getattr(priced, field) for field in COST_FIELDS}
    return replace(record, repriced=record.repriced + 1, **cost)


def correction(row: Row, priced: Call) -> Call:
    """The record that gives a row the cost of `priced`, whatever is replayed afterwards."""
    return _with_cost_of(max(row.records or (row.call,), key=_figure_rank), priced)
