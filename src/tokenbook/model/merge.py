"""One reply, one row: the pure function from records to rows.

Every choice is a maximum or a minimum under a total order, so the rows depend on the set of
records alone, not on the order that they came in or on how often.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.call import (
    BILLED,
    COST_FIELDS,
    DEFAULT_ACCOUNT,
    LOST,
    SUBSCRIPTION,
    TOKEN_FIELDS,
    Call,
)
from tokenbook.model.reported import is_reported
from tokenbook.model.usage import SETTLED

Pricer = Callable[[Call], Call]

_WORST_FIRST = ("none", "pending", "missing", "invalid", "partial", "final", "settled")
_MISSING = _WORST_FIRST.index("missing")
_PARTIAL = _WORST_FIRST.index("partial")
_HELD_ON = "the results were booked under other tags, so the batch still counts at its hold"
_NO_STATUS = 1000
# What `reprice` adds to a reported record's count, to stand out from what merging adds.
_CORRECTED = 1000
# An id this long is no other reply's, at any host.
UNIQUE_ID_LENGTH = 20
# What only the request that caused the reply can tell of its price.
_PRICE_TERMS = ("price_time_ms", "completion_window", "mode")
# What a row takes from the request that caused the reply, whichever record has its figures.
# fmt: off
_FROM_ORIGIN = (
    "id", "time_ms", "recorded_ms", "source", "api", "endpoint", "client", "key", "attempt",
    "feature", "user", "session", "tags", "request_id", "latency_ms", "first_token_ms",
    "creates", "held_nanos", "asked_model", "prefixes",
)
# fmt: on


class Row(msgspec.Struct, frozen=True, gc=False):
    call: Call
    # What it was merged from; empty when the call is its own only record.
    records: tuple[Call, ...] = ()


def merge(records: Iterable[Call], price: Pricer) -> list[Row]:
    """`price` is used only where the figures were priced on other terms than the request's."""
    by_reply: dict[object, list[Call]] = {}
    for record in _latest(records, price):
        reply = (record.response_id,) if record.response_id else record.id
        by_reply.setdefault(reply, []).append(record)

    rows = []
    for group in by_reply.values():
        if len(group) == 1:
            rows.append(_row(group, price))
            continue
        for same_provider in _split_providers(group):
            rows += [_row(same_reply, price) for same_reply in _split_replies(same_provider)]
    return rows


def _latest(records: Iterable[Call], price: Pricer) -> Iterable[Call]:
    """The last word of each request. Once one has been called billed, it stays so."""
    latest: dict[str, Call] = {}
    disputed = set()
    for record in records:
        known = latest.setdefault(record.id, record)
        if known is not record:
            if (known.billing == SUBSCRIPTION) != (record.billing == SUBSCRIPTION):
                disputed.add(record.id)
            if _supersedes(record, known):
                latest[record.id] = record
    for call_id in disputed:
        if latest[call_id].billing == SUBSCRIPTION:
            latest[call_id] = price(replace(latest[call_id], billing=BILLED))
    return latest.values()


def _supersedes(record: Call, known: Call) -> bool:
    if record.revision != known.revision:
        return record.revision > known.revision
    # A reprice outranks a replay, and of two replays the first one stands.
    return _replay_rank(record) > _replay_rank(known)


def _replay_rank(record: Call) -> tuple[Any, ...]:
    # Logs copy their lines from each other, and may give the copy a later time.
    told_ms = record.time_ms if record.retold else 0
    is_billed = record.billing != SUBSCRIPTION
    return record.repriced, -told_ms, -record.recorded_ms, is_billed, msgspec.json.encode(record)


def usage_counts(record: Call) -> tuple[object, ...]:
    tokens = tuple(getattr(record, field) for field in TOKEN_FIELDS[:4])
    return (
        tokens
        if record.input_tokens is not None
        else tuple(c.context_tokens or c.quantity for c in record.charges)
    )


def _host_doubt(record: Call) -> int:
    """A request shows its host. A bare reply, a log or a span may only name the model's maker."""
    return 2 if record.retold else not record.endpoint


def _split_providers(group: list[Call]) -> Iterable[list[Call]]:
    """A record that is unsure of its host joins the one host at which the reply was better seen."""
    if all(record.provider == group[0].provider for record in group):
        return (group,)
    may_move = len(group[0].response_id or "") >= UNIQUE_ID_LENGTH
    placed: list[tuple[str, Call]] = []
    for record in sorted(group, key=_host_doubt):
        surer = [
            (host, other) for host, other in placed if _host_doubt(other) < _host_doubt(record)
        ]
        hosts = {host for host, other in surer if record.retold or _could_join(record, [other])}
        moves = may_move and len(hosts) == 1 and all(host != record.provider for host, _ in surer)
        placed.append((hosts.pop() if moves else record.provider, record))
    by_provider: dict[str, list[Call]] = {}
    for host, record in placed:
        by_provider.setdefault(host, []).append(record)
    return by_provider.values()


def _split_replies(group: list[Call]) -> list[list[Call]]:
    """A retold record never makes a reply of its own beside another, whatever its counts."""
    first_hand = sorted((record for record in group if not record.retold), key=_origin_order)
    replies = sorted(_first_hand_replies(first_hand), key=lambda held: _origin_order(held[0]))
    if len(replies) <= 1:
        return [group]
    joined = [list(held) for held in replies]
    for record in group:
        if record.retold:
            matches = (at for at, held in enumerate(replies) if _could_join(record, held))
            joined[next(matches, 0)].append(record)
    return joined


def _first_hand_replies(group: list[Call]) -> Iterator[list[Call]]:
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
            counts = usage_counts(record) if record.usage_status == "final" else None
            by_counts.setdefault(counts, []).append(record)
        if len(by_counts.keys() - {None}) == 1:
            yield records
        else:
            yield from by_counts.values()


def _could_join(record: Call, held: list[Call]) -> bool:
    finals = {usage_counts(other) for other in held if other.usage_status == "final"}
    return record.usage_status != "final" or not finals or usage_counts(record) in finals


def _origin_order(record: Call) -> tuple[Any, ...]:
    if is_reported(record):  # After what we saw go out, and by our clock, not its sender's.
        return False, False, False, True, True, record.recorded_ms, record.id
    seen_secondhand = record.source in ("import", "record")
    undated = record.price_time_ms is None
    # A bare reply has the provider's clock, and none of the request's tags.
    knowledge = record.retold, not record.creates, seen_secondhand, undated, not record.endpoint
    return *knowledge, record.time_ms, record.id


def _tokens_seen(record: Call) -> int:
    return (record.input_tokens or 0) + (record.output_tokens or 0)


def _figure_rank(record: Call) -> tuple[int, ...]:
    tokens_seen = _tokens_seen(record)
    status = _WORST_FIRST.index(record.usage_status)
    # A copy of a stream that was cut may call itself final, so it beats a cut only by seeing more.
    trust = min(status, _PARTIAL) if record.retold else status
    # Before `repriced`, which an earlier merge may have raised for the record that came first.
    success = -(record.status or _NO_STATUS)
    # Out of its wrapper, a batch's reply looks like one at the standard price.
    is_result = record.tier == "batch" and not record.creates
    rank = trust, tokens_seen, not record.retold, status, success, is_result, record.repriced
    if status < _MISSING:
        return 0, *rank
    if not is_reported(record):
        return 2, *rank
    # A key's holder cannot take spend back: our figures outrank its, and of those the dearest wins.
    return 1, record.repriced // _CORRECTED, record.cost_nanos or 0, *rank


def _best(records: Sequence[Call]) -> Call:
    reports = [r for r in records if is_reported(r) and r.usage_status == "final" and not r.retold]
    if reports:
        records = [r for r in records if not any(_is_copy(r, report) for report in reports)]
    return max(records, key=_figure_rank)


def _is_copy(record: Call, report: Call) -> bool:
    """A span often lacks the cached tokens, and so is dearer than the reply that it tells of."""
    agrees = record.key == report.key or record.model in (None, report.model)
    return record.retold and agrees and _tokens_seen(record) <= _tokens_seen(report)


def _row(records: list[Call], price: Pricer) -> Row:
    if len(records) == 1:
        (only,) = records
        return Row(only) if only.account else Row(replace(only, account=DEFAULT_ACCOUNT), (only,))
    records = sorted(records, key=_origin_order)
    origin = records[0]
    best = _best(records)
    account = next((record.account for record in records if record.account), DEFAULT_ACCOUNT)
    if origin.held_nanos and best.usage_status == SETTLED and _payer(best) != _payer(origin):
        # The results count against another allowance, so they cannot replace this one's hold.
        return Row(replace(origin, account=account, usage_note=_HELD_ON), tuple(records))
    on_its_terms = _kept_until(replace(best, **_terms(best, records)), records)
    if on_its_terms != best:
        # Kept among the records, so that a later merge does not price it at later rates.
        position = records.index(best)
        priced = price(replace(on_its_terms, account=account, key=origin.key))
        best = records[position] = _with_cost_of(on_its_terms, priced)
        if is_reported(best) and _best(records) is not best:
            return _row(records, price)  # It was the dearest only on terms of its own.
    kept = {field: getattr(origin, field) for field in _FROM_ORIGIN} if best is not origin else {}
    if best.retold and not origin.retold:
        kept |= {"status": origin.status, "error": origin.error}
    return Row(replace(best, account=account, **kept), tuple(records))


def _payer(record: Call) -> tuple[object, ...]:
    return record.key, record.feature, record.user, record.session, record.tags


def _terms(best: Call, records: list[Call]) -> dict[str, Any]:
    """What the best figures are to be priced on. The first of `records` is the origin."""
    origin = records[0]
    terms = {field: getattr(origin, field) for field in _PRICE_TERMS}
    terms |= {"model": best.model or origin.model, "region": best.region or origin.region}
    terms["provider"] = min(records, key=_host_doubt).provider
    is_anothers_word = is_reported(origin) and origin.key != best.key
    if best.retold and not (origin.retold or is_anothers_word):
        terms |= {"model": origin.model or best.model, "tier": origin.tier or best.tier}
        terms["key"] = origin.key
    if best.billing == SUBSCRIPTION and any(other.billing != SUBSCRIPTION for other in records):
        terms["billing"] = BILLED
    return terms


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


def correction_record(row: Row, priced: Call) -> Call:
    """The record that gives a row the cost of `priced`, whatever is replayed afterwards."""
    best = _with_cost_of(_best(row.records or (row.call,)), priced)
    return replace(best, repriced=best.repriced + _CORRECTED) if is_reported(best) else best


def release_record(row: Row) -> Call:
    """The record that takes a row's hold away, whatever is replayed afterwards."""
    origin = min(row.records or (row.call,), key=_origin_order)
    return replace(origin, held_nanos=None, repriced=origin.repriced + 1)


def lost_record(start: Call, note: str = "tokenbook stopped while the call was in flight") -> Call:
    """The record of a call whose result may never come. If it does, it outranks this."""
    return replace(start, revision=LOST, writer=None, usage_status="missing", usage_note=note)
