"""Decides which records are of the same call. Start with `group_by_call`.

A call is a request that was sent. A response id only helps to find the other records of a request:
two requests that one witness saw are two calls, whatever ids came back.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from tokenbook.model import evidence
from tokenbook.model.call import STARTED, Call
from tokenbook.model.evidence import Witness, size_of, total_tokens, usage_counts, witness_of
from tokenbook.model.figures import Sightings, best_figures, origin_order, provider_uncertainty
from tokenbook.model.response_ids import (
    CROWDED_ABOVE,
    UNIQUE_ID_LENGTH,
    is_clock_reading,
    looks_random,
)
from tokenbook.model.span_nesting import TRACE_ID_LENGTH, repeated_spans

_Key = TypeVar("_Key")
# The records of one call. The first is from its most direct witness.
_Group = list[Call]


def group_by_call(records: Collection[Call], crowded: Collection[str]) -> list[Sightings]:
    """Group records, of which each request has one. `crowded` is as for `merge`."""
    # 1. Set aside the records that name the one inside them: a proxy's, or an inner span.
    inner_of = _forwarded_calls(records) | repeated_spans(records)
    crowded = crowded_ids(records).union(crowded)
    groups: list[_Group] = []
    by_response: dict[str, list[Call]] = {}
    for record in records:
        if record.id not in inner_of:
            if record.response_id:
                by_response.setdefault(record.response_id, []).append(record)
            else:
                groups.append([record])
    # 2. Match the records that share a response id.
    for response_id, same_id in by_response.items():
        if len(same_id) == 1:
            groups.append(same_id)
        elif response_id in crowded:
            groups += _by(lambda each: response_key(each) or each.id, _in_order(same_id)).values()
        else:
            for same_host in _split_by_provider(same_id):
                groups += _match_by_response_id(same_host)
    # 3. Match the rest on evidence.
    groups = _match_on_evidence(groups, crowded)
    return _with_outer_records(groups, inner_of, records)


def are_unrelated(records: Collection[Call]) -> bool:
    """Whether each record is plainly a call of its own, as in most batches."""
    if any(record.proxy_call_id or record.span_id for record in records):
        return False
    response_ids = [record.response_id for record in records if record.response_id]
    return len(set(response_ids)) == len(response_ids) and _have_one_witness(records)


def _have_one_witness(records: Iterable[Call]) -> bool:
    samples = {(r.source, r.retold, r.creates, not r.endpoint, r.client): r for r in records}
    return len(set(map(_witness, samples.values()))) < 2


def crowded_ids(records: Collection[Call]) -> set[str]:
    if len(records) <= CROWDED_ABOVE:
        return set()
    ids = [record.response_id for record in records if record.creates and record.response_id]
    if len(ids) - len(set(ids)) < CROWDED_ABOVE:
        return set()
    return {each for each, count in Counter(ids).items() if count > CROWDED_ABOVE}


def response_key(record: Call) -> tuple[object, ...] | None:
    """For a witness that sees one response many times, what all those records have in common."""
    witness, key = witness_of(record), (record.response_id, record.provider)
    if witness is Witness.FETCH:
        return *key, record.variant, record.time_ms, usage_counts(record)
    return (*key, record.variant) if witness is Witness.LOG else None


def _by(key: Callable[[Call], _Key], records: Iterable[Call]) -> dict[_Key, list[Call]]:
    grouped: dict[_Key, list[Call]] = {}
    for record in records:
        grouped.setdefault(key(record), []).append(record)
    return grouped


def _witness(record: Call) -> tuple[Witness, str]:
    """Each library that makes spans is a witness of its own."""
    witness = witness_of(record)
    return witness, (record.client or "") if witness is Witness.SPAN else ""


def _in_order(records: Iterable[Call]) -> list[Call]:
    """Sort by witness, and then put the records that say most about their response first."""

    def order(record: Call) -> tuple[Any, ...]:
        is_vague = record.usage_status != "final", record.variant is None, not record.account
        return _witness(record), is_vague, origin_order(record)

    return sorted(records, key=order)


def _forwarded_calls(records: Collection[Call]) -> dict[str, Call]:
    """Map the id of each record of a call to a tokenbook proxy to that proxy's own record."""
    if not (outers := [record for record in records if record.proxy_call_id]):
        return {}
    by_id = {record.id: record for record in records}
    forwarded, taken = {}, set()
    # If a cache between the two repeats the header, only the first call reached the proxy.
    for outer in sorted(outers, key=lambda each: (each.client_reported, each.time_ms, each.id)):
        inner = by_id.get(outer.proxy_call_id or "")
        # The proxy's call must have ended, so that it stays in flight and held until it has.
        if inner and inner.source == "proxy" and inner.revision != STARTED:
            place = inner.id, witness_of(outer)
            if place not in taken and not _would_hide_spend(outer, inner):
                forwarded[outer.id] = inner
                taken.add(place)
    return forwarded


def _would_hide_spend(outer: Call, inner: Call) -> bool:
    """A client cannot take back a call that it reported by naming a cheaper one."""
    if not outer.client_reported or (outer.reported_nanos or 0) <= (inner.cost_nanos or 0):
        return False
    return total_tokens(outer) > total_tokens(inner) or not evidence.models_agree(outer, inner)


def _with_outer_records(
    groups: list[_Group], inner_of: dict[str, Call], records: Collection[Call]
) -> list[Sightings]:
    calls = [Sightings(group) for group in groups]
    if not inner_of:
        return calls
    call_of = {record.id: call for call in calls for record in call.records}
    for outer in (record for record in records if record.id in inner_of):
        inner, passed = inner_of[outer.id], {outer.id}
        while inner.id in inner_of and inner.id not in passed:
            passed.add(inner.id)
            inner = inner_of[inner.id]
        if inner.id not in call_of:  # The records name each other.
            calls.append(Sightings([outer]))
        elif outer.retold and outer.response_id and outer.response_id == inner.response_id:
            # An outer span of the same response may know more, unless it sums several calls.
            call = call_of[inner.id]
            if size_of(inner) in (0, size_of(outer)):
                call.records.append(outer)
            else:
                call.outer += (outer,)
        else:
            call_of[inner.id].outer += (outer,)
    return calls


def _split_by_provider(records: list[Call]) -> Iterable[list[Call]]:
    """A record with an uncertain provider joins the provider that more certain records agree on."""
    if all(record.provider == records[0].provider for record in records):
        return (records,)
    is_unique_id = len(records[0].response_id or "") >= UNIQUE_ID_LENGTH
    host_of: dict[str, str] = {}
    surer: list[Call] = []
    for _, same in groupby(sorted(records, key=provider_uncertainty), provider_uncertainty):
        for record in (equals := list(same)):
            hosts = {host_of[each.id] for each in surer if _counts_allow([each], record)}
            is_known = any(host_of[each.id] == record.provider for each in surer)
            moves = is_unique_id and len(hosts) == 1 and not is_known
            host_of[record.id] = hosts.pop() if moves else record.provider
        surer += equals
    return _by(lambda record: host_of[record.id], records).values()


def _match_by_response_id(records: list[Call]) -> list[_Group]:
    """Add each witness's responses to the calls that more direct witnesses saw, one to one."""
    seen, id_repeats = [], False
    for _, own in groupby(_in_order(records), _witness):
        seen.append(responses := _responses_seen(list(own), id_repeats))
        id_repeats |= len(responses) > 1 and responses[0][0].creates
    calls: list[_Group] = []
    for responses in seen:
        joined: dict[str, _Group] = {}
        waiting = {response[0].id: response for response in responses}
        by_id = {call[0].id: call for call in calls}
        # Where the id repeats, only time and counts can tell which response is which.
        for needs_counts in (True, False) if id_repeats and calls else ():
            fits = partial(_fits_in_time, by_id, needs_counts)
            dated = [each[0] for each in waiting.values() if each[0].price_time_ms is not None]
            free = [call[0] for call in calls if call[0].id not in joined]
            for call_id, copy in evidence.pair_up(dated, free, fits).items():
                joined[call_id] = waiting.pop(copy.id)
        new = []
        for response in waiting.values():
            first = response[0]
            free_calls = (call for call in calls if call[0].id not in joined or not first.creates)
            if call := next((each for each in free_calls if _fits(each, first, id_repeats)), None):
                joined[call[0].id] = [*joined.get(call[0].id, ()), *response]
            else:
                new.append(response)
        calls = [call + joined.get(call[0].id, []) for call in calls] + new
    return calls


def _responses_seen(records: list[Call], id_repeats: bool) -> list[_Group]:
    """Group one witness's records with one response id by the response that they describe."""
    witness = witness_of(records[0])
    if witness <= Witness.TRACKER and len(records) == 2 and _is_passed_on(*records):
        return [records]
    if witness <= Witness.TRACKER or (witness is Witness.SPAN and id_repeats):
        return [[record] for record in records]
    responses: list[_Group] = []
    for record in records:
        same = (each for each in responses if _is_seen_again(each[0], record))
        if response := next(same, None):
            response.append(record)
        else:
            responses.append([record])
    return responses


def _is_passed_on(one: Call, other: Call) -> bool:
    """Whether one call got its response from the other, as through a program's own gateway."""
    if not (looks_random(one.response_id or "") and one.latency_ms and other.latency_ms):
        return False
    inner, outer = sorted((one, other), key=lambda each: (each.latency_ms, -each.time_ms))
    spare_ms = (outer.latency_ms or 0) - (inner.latency_ms or 0) + 1  # Both are rounded.
    is_alike = one.account == other.account and usage_counts(one) == usage_counts(other)
    return is_alike and 0 <= inner.time_ms - outer.time_ms <= spare_ms and _may_absorb(one, other)


def _is_seen_again(first: Call, record: Call) -> bool:
    """Whether a record with the same id and witness as an earlier one is of the same response."""
    witness, is_random = witness_of(record), looks_random(record.response_id or "")
    if witness in (Witness.LOG, *evidence.TRACKER_LOGS):
        return _variants_agree(first, record)
    if not (_accounts_agree([first], record) and _counts_allow([first], record)):
        return False
    if witness is Witness.FETCH:
        return _variants_agree(first, record)
    if witness is Witness.SPAN:  # A retrieval, or a framework's cache, makes a span too.
        is_alike = len({size_of(first), size_of(record)} - {0}) < 2
        return (is_random and is_alike) or not record.span_id  # Older records have no span id.
    if witness is not Witness.EXCHANGE and record.usage_status != "final":
        return True  # An earlier state of the response.
    times = {first.price_time_ms, record.price_time_ms} - {None}
    is_same_time = len(times) < 2 or witness is Witness.RECORDED_RESPONSE
    is_same_caller = is_random or witness is not Witness.EXCHANGE or _tags(first) == _tags(record)
    return is_same_time and is_same_caller and _variants_agree(first, record)


def _tags(record: Call) -> tuple[object, ...]:
    return record.feature, record.user, record.session, record.tags


def _variants_agree(first: Call, record: Call) -> bool:
    """A record with no variant is the first of a numbered series, or else may be of any content."""
    shorter, longer = sorted((first.variant or "", record.variant or ""), key=len)
    return shorter == longer or (longer.startswith(shorter) and not longer.isdecimal())


def _accounts_agree(call: _Group, record: Call) -> bool:
    known = {each.account for each in call if not each.retold} - {None}
    if record.retold or not record.account:
        return True
    return record.account in known or not known


def _counts_allow(call: _Group, record: Call) -> bool:
    """Final counts that were read from a response never differ. A log's or a span's may."""
    if record.retold or record.usage_status != "final":
        return True
    finals = [each for each in call if each.usage_status == "final" and not each.retold]
    return not finals or any(usage_counts(each) == usage_counts(record) for each in finals)


def _fits(call: _Group, record: Call, id_repeats: bool) -> bool:
    """Whether a record joins a call with its response id, however far apart their times are."""
    original, response_id = call[0], record.response_id or ""
    if not (_accounts_agree(call, record) and _counts_allow(call, record)):
        return False
    if witness_of(record) is Witness.TRACKER:
        # A gateway between a tracked program and the proxy may drop the proxy's call id.
        return looks_random(response_id) and not id_repeats and _surrounds(record, original)
    if not record.creates:
        return True
    if is_clock_reading(response_id) and not _may_absorb(original, record):
        return False
    if id_repeats:
        is_undated = None in (original.price_time_ms, record.price_time_ms)
        return is_undated and _may_absorb(original, record)
    if not record.retold or looks_random(response_id) or original.usage_status != "final":
        return True
    is_near = abs(original.time_ms - record.time_ms) < evidence.CLOCK_GAP_MS
    is_same_size = size_of(record) in (0, size_of(original))
    return is_near or is_same_size or original.input_tokens == record.input_tokens


def _surrounds(outer: Call, inner: Call) -> bool:
    if outer.client_reported:
        return abs(outer.time_ms - inner.time_ms) < evidence.CLOCK_GAP_MS
    return 0 <= inner.time_ms - outer.time_ms <= (outer.latency_ms or 0)


def _fits_in_time(calls: dict[str, _Group], needs_counts: bool, original: Call, copy: Call) -> bool:
    call = calls[original.id]
    if witness_of(copy) is Witness.TRACKER or not evidence.ended_in_time(original, copy):
        return False
    if not (_accounts_agree(call, copy) and _counts_allow(call, copy)):
        return False
    if needs_counts:
        agrees = evidence.counts_agree(original, copy)
    else:  # One of them saw only part of the call.
        agrees = not original.usage_status == copy.usage_status == "final"
    return agrees and _is_same_caller(original, copy)


def _may_absorb(original: Call, copy: Call) -> bool:
    """Evidence can be guessed, so a client's record never takes in what another sender recorded."""
    if not original.client_reported:
        return not (copy.client_reported and original.source in ("import", "record", "otel"))
    return copy.client_reported and copy.key == original.key


def _is_same_caller(original: Call, copy: Call) -> bool:
    return len({original.user, copy.user} - {None}) < 2 and _may_absorb(original, copy)


def _match_on_evidence(groups: list[_Group], crowded: Collection[str]) -> list[_Group]:
    if _have_one_witness([group[0] for group in groups]):
        return groups
    groups = [group if len(group) == 1 else sorted(group, key=origin_order) for group in groups]
    if not (copies := [group[0] for group in groups if evidence.may_be_copy(group[0], crowded)]):
        return groups
    copy_ids = {copy.id for copy in copies}
    calls = {group[0].id: group for group in groups}
    ended = (group[0] for group in groups if evidence.has_evidence(group[0]))
    # A store finds an original by its row's counts, so they must be the ones that are compared.
    originals = [each for each in ended if size_of(best_figures(calls[each.id])) == size_of(each)]
    by_size = _by(size_of, originals) | {evidence.ANY_SIZE: originals}

    def fits(original: Call, copy: Call) -> bool:
        ids = {original.response_id, copy.response_id} - {None}
        if len(ids) > 1 or (original.response_id and copy.response_id and ids.isdisjoint(crowded)):
            return False
        if copy.response_id and not original.response_id and original.provider != copy.provider:
            return False  # Taking the original's provider would part it from others with its id.
        call = calls[original.id]
        return (
            evidence.counts_agree(original, copy)
            and evidence.ended_in_time(original, copy)
            and _is_same_caller(original, copy)
            and _accounts_agree(call, copy)
            and evidence.models_agree(original, copy)
            and (not _needs_span_proof(original, copy) or _are_spans_of_one_call(original, copy))
            and {*map(_witness, call)}.isdisjoint(map(_witness, calls[copy.id]))
        )

    # Copies with counts go first, and the more direct witnesses among them.
    rounds = _by(lambda each: (_witness(each), -evidence.size_sought(each)), copies)
    for witness, negative_size in sorted(rounds):
        free = [
            each
            for each in by_size.get(-negative_size, ())
            # Between spans, one that has a response id is the original.
            if each.id in calls
            and (_witness(each) < witness or (each.span_id and each.id not in copy_ids))
        ]
        own = rounds[witness, negative_size]
        pairs = evidence.pair_up(own, free, fits, evidence.bounded_start_times) if free else {}
        for original_id, copy in pairs.items():
            calls[original_id] += calls.pop(copy.id)
    return list(calls.values())


def _needs_span_proof(original: Call, copy: Call) -> bool:
    return witness_of(original) is Witness.SPAN and witness_of(copy) not in evidence.TRACKER_LOGS


def _are_spans_of_one_call(one: Call, other: Call) -> bool:
    if span_key(one) is not None and span_key(one) == span_key(other):
        return True
    if one.response_id and other.response_id:
        return False
    # A framework's span may be in another trace than the SDK's, but it is open all the while.
    inner, outer = sorted((one, other), key=lambda each: (each.latency_ms or 0, -each.time_ms))
    spare_ms = (outer.latency_ms or 0) - (inner.latency_ms or 0) + 2  # All are rounded.
    is_within = 0 <= inner.time_ms - outer.time_ms <= spare_ms
    return is_within and counts_key(one) is not None and counts_key(one) == counts_key(other)


def counts_key(span: Call) -> tuple[object, ...] | None:
    """What two libraries' spans of one call share, even if they are in different traces."""
    if not (span.span_id and span.output_tokens):
        return None
    return span.input_tokens, span.output_tokens, evidence.minute_of(span.time_ms)


def span_key(span: Call) -> tuple[object, ...] | None:
    """What two libraries' spans of one call share, even if the spans between them are unknown."""
    if not (span.span_id and size_of(span)):
        return None
    return span.span_id[:TRACE_ID_LENGTH], size_of(span), evidence.minute_of(span.time_ms)
