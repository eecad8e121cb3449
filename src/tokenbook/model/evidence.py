"""Decides whether two records with no unique id in common can be of the same call.

The evidence is the model, the token counts and the time. It is only ever used between different
*witnesses*, such as the proxy and an agent's log, and only to pair their records one to one. The
record from the less direct witness is the *copy*, and the other is its *original*.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

from tokenbook.model.call import TOKEN_FIELDS, Call
from tokenbook.model.periods import MINUTE_MS
from tokenbook.model.response_ids import looks_random
from tokenbook.model.usage import SETTLED

# The size of a span that has no counts, which an original of any size may match.
ANY_SIZE = -1
# Minutes and hours are counted from here. Schedulers start work on the round ones.
GRID_START_MS = 37 * MINUTE_MS + 23_456
# How far a client's clock may be from the server's.
CLOCK_GAP_MS = 5 * MINUTE_MS
# The `client` of a record from another tracker's log starts with one of these.
GATEWAY_CLIENT, APP_CLIENT = "gateway/", "app/"
# That of a row in the user's own log, and of one whose time is written without seconds.
OWN_LOG_CLIENT, MINUTE_LOG_CLIENT = f"{APP_CLIENT}log", f"{APP_CLIENT}log-minutes"
# Times this close are paired first.
_CLOSE_MS = 1000
_counts: Callable[[Call], tuple[object, ...]] = attrgetter(*TOKEN_FIELDS[:4])


class Witness(IntEnum):
    """How a call was seen, from the most direct way to the least."""

    PROXY = 0
    TRACKER = 1
    EXCHANGE = 2
    IMPORTED_RESPONSE = 3
    RECORDED_RESPONSE = 4
    LOG = 5
    SPAN = 6
    # Rows of a log that a gateway kept, or that the program itself kept. They often lack an id.
    GATEWAY_LOG = 7
    APP_LOG = 8
    # The program's log without seconds, as a spreadsheet saves it.
    MINUTE_LOG = 9
    # A retrieval, a poll or a batch download of a response that another request created.
    FETCH = 10


TRACKER_LOGS = (Witness.GATEWAY_LOG, Witness.APP_LOG, Witness.MINUTE_LOG)


class _Tolerance(NamedTuple):
    """How many seconds from a copy's time its original may have begun and ended."""

    began_before: int
    ended_before: int
    began_after: int
    # See `bounded_start_times`. The closer that a witness's times are, the shorter this can be.
    period: int | None = 3600


_TOLERANCES = {
    Witness.RECORDED_RESPONSE: _Tolerance(240, 120, 15),
    Witness.LOG: _Tolerance(900, 120, 60, None),
    Witness.SPAN: _Tolerance(15, 15, 15, 600),
    Witness.GATEWAY_LOG: _Tolerance(15, 15, 15),
    Witness.APP_LOG: _Tolerance(240, 15, 15),
    Witness.MINUTE_LOG: _Tolerance(240, 15, 15),
}
_USUAL, _WITHOUT_COUNTS = _Tolerance(120, 15, 15), _Tolerance(2, 2, 2, 60)


def witness_of(record: Call) -> Witness:
    if not record.creates:
        return Witness.FETCH
    if record.retold:
        if record.source != "import":
            return Witness.SPAN
        if (client := record.client or "").startswith(GATEWAY_CLIENT):
            return Witness.GATEWAY_LOG
        if client == MINUTE_LOG_CLIENT:
            return Witness.MINUTE_LOG
        return Witness.APP_LOG if client.startswith(APP_CLIENT) else Witness.LOG
    if record.source == "import":
        return Witness.EXCHANGE if record.endpoint else Witness.IMPORTED_RESPONSE
    if record.source == "record":
        return Witness.RECORDED_RESPONSE
    return Witness.TRACKER if record.source == "track" else Witness.PROXY


def is_tracker_log(record: Call) -> bool:
    """Whether the record is a row of another tracker's export, or of the user's own log."""
    return record.retold and witness_of(record) in TRACKER_LOGS


def dropped_ms(time_ms: int, witness: int) -> int:
    """A spreadsheet saves times without seconds, so such a time stands for its whole minute."""
    return MINUTE_MS if not time_ms % MINUTE_MS and witness in TRACKER_LOGS else 0


def _dropped_ms(record: Call) -> int:
    return 0 if record.time_ms % MINUTE_MS else dropped_ms(record.time_ms, witness_of(record))


def last_start_ms(original: Call) -> int:
    """The latest time that the record's own time may stand for."""
    return original.time_ms + max(_dropped_ms(original) - 1, 0)


def usage_counts(record: Call) -> tuple[object, ...]:
    """The counts that tell apart two responses with the same id."""
    if record.input_tokens is not None:
        return _counts(record)
    return tuple(line.context_tokens or line.quantity for line in record.charges)


def total_tokens(record: Call) -> int:
    return (record.input_tokens or 0) + (record.output_tokens or 0)


def size_of(record: Call) -> int:
    """The one count that all witnesses agree on. Libraries differ in what input includes."""
    return record.output_tokens or record.input_tokens or 0


def size_sought(copy: Call) -> int:
    return size_of(copy) or (ANY_SIZE if witness_of(copy) is Witness.SPAN else 0)


def has_evidence(record: Call) -> bool:
    """Whether the record is of one finished call, at a known time."""
    is_over = record.usage_status not in ("pending", SETTLED)
    return is_over and record.price_time_ms is not None and not record.summarizes


def may_be_copy(record: Call, crowded: Collection[str]) -> bool:
    """Whether the record needs evidence to find its original, because its id cannot."""
    if record.source in ("proxy", "track") and record.creates:
        return False
    response_id = record.response_id
    if not response_id or response_id in crowded:
        return has_evidence(record)
    return record.creates and not looks_random(response_id) and has_evidence(record)


def live_call_time(call_id: str) -> int:
    """The time that a live call's id starts with, or 0 if this is no such id."""
    try:
        return int(call_id[:11], 16)
    except ValueError:
        return 0


def minute_of(time_ms: int) -> int:
    return (time_ms - GRID_START_MS) // MINUTE_MS


def _seen_at(copy: Call) -> int:
    # A response with an id is dated by the host's clock, but it was recorded on ours.
    is_just_recorded = copy.source == "record" and copy.response_id and not copy.client_reported
    return copy.recorded_ms if is_just_recorded else copy.time_ms


def _tolerance(copy: Call) -> _Tolerance:
    if size_sought(copy) == ANY_SIZE:
        return _WITHOUT_COUNTS
    return _TOLERANCES.get(witness_of(copy), _USUAL)


def start_times(copy: Call) -> tuple[int, int]:
    """The earliest and the latest time at which the copy's original may have begun."""
    return _start_times(copy, _seen_at(copy), _tolerance(copy))


def _start_times(copy: Call, seen_ms: int, tolerance: _Tolerance) -> tuple[int, int]:
    # An SDK's span includes its retries, and the try that succeeded is the last.
    retries_ms = min(copy.latency_ms or 0, MINUTE_MS) if size_of(copy) else 0
    return (
        seen_ms - tolerance.began_before * 1000,
        seen_ms + tolerance.began_after * 1000 + retries_ms + _dropped_ms(copy),
    )


def bounded_start_times(copy: Call) -> tuple[int, int]:
    """`start_times` within the fixed period, of an hour or less, in which the copy was seen.

    Without this bound, a steady flow of equal calls would be one chain of overlapping times, all of
    which would be loaded for each new call. An agent's calls are never that alike.
    """
    seen_ms, tolerance = _seen_at(copy), _tolerance(copy)
    earliest, latest = _start_times(copy, seen_ms, tolerance)
    if tolerance.period is None:
        return earliest, latest
    length_ms = tolerance.period * 1000
    start_ms = seen_ms - (seen_ms - GRID_START_MS) % length_ms
    return max(earliest, start_ms), min(
        latest, max(start_ms + length_ms - 1, seen_ms + _dropped_ms(copy))
    )


def ended_in_time(original: Call, copy: Call) -> bool:
    if copy.client == MINUTE_LOG_CLIENT and original.client == OWN_LOG_CLIENT:
        return 0 <= original.time_ms - copy.time_ms < MINUTE_MS  # Both are from one clock.
    ended_ms = original.time_ms + (original.latency_ms or 0) + _dropped_ms(original)
    return ended_ms >= _seen_at(copy) - _tolerance(copy).ended_before * 1000


def models_agree(one: Call, other: Call) -> bool:
    """One may name an alias, and the other its dated snapshot or its maker's path."""
    names = ((each.model or "").lower().rpartition("/")[2] for each in (one, other))
    shorter, longer = sorted(names, key=len)
    _, found, rest = longer.partition(shorter) if shorter else ("", "", "")
    return not shorter or (bool(found) and not rest.lstrip("-@:v").rstrip("0123456789-:v"))


def counts_agree(original: Call, copy: Call) -> bool:
    if size_sought(copy) == ANY_SIZE:
        return not (copy.error and original.usage_status == "final")
    if not copy.retold:
        statuses = {original.status, copy.status} - {None}
        is_known = bool(usage_counts(copy)) or (original.status == copy.status and bool(copy.error))
        return is_known and usage_counts(original) == usage_counts(copy) and len(statuses) < 2
    if size_of(original) != size_of(copy):
        return False
    return copy.input_tokens is None or not _inputs(original).isdisjoint(_inputs(copy))


def _inputs(record: Call) -> set[int]:
    """The input count with and without the cached tokens, which a span may leave out."""
    whole = record.input_tokens or 0
    return {whole, whole - (record.cache_read_tokens or 0) - (record.cache_write_tokens or 0)}


def pair_up(
    copies: Sequence[Call],
    originals: Sequence[Call],
    fits: Callable[[Call, Call], bool],
    times: Callable[[Call], tuple[int, int]] = start_times,
) -> dict[str, Call]:
    """Make as many pairs as possible, and return each original's copy by the original's id.

    `fits` takes an original and a copy. The order of the arguments does not affect the result.
    """
    by_time = sorted(originals, key=lambda each: (each.time_ms, each.id))
    free, waiting = by_time.copy(), sorted(copies, key=lambda each: (_seen_at(each), each.id))
    pairs: dict[str, Call] = {}

    def fitting(copy: Call, among: list[Call], within_ms: int = 2**53) -> "filter[int]":
        (earliest, latest), seen_ms = times(copy), _seen_at(copy)
        whole_minute = earliest - earliest % MINUTE_MS
        first = bisect_left(among, max(whole_minute, seen_ms - within_ms), key=_time)
        last = bisect_right(among, min(latest, seen_ms + within_ms), key=_time)
        return filter(
            lambda at: last_start_ms(among[at]) >= earliest and fits(among[at], copy),
            range(first, last),
        )

    for within_ms in (_CLOSE_MS // 20, _CLOSE_MS, 2**53):
        waiting, copies = [], waiting
        for copy in copies:
            if (at := next(fitting(copy, free, within_ms), None)) is None:
                waiting.append(copy)
            else:
                pairs[free.pop(at).id] = copy

    # If one clock is ahead, the closest pairs are each off by a call, and the first and last calls
    # are left over. Search for a chain of pairs that can all move up by one.
    unvisited = by_time.copy()
    for first in waiting if free else ():
        # Each step is a copy, with the originals that would change hands to get as far as it.
        steps: list[tuple[Call, _Moves]] = [(first, None)]
        for copy, moves in steps:
            reached = [unvisited.pop(at) for at in reversed(list(fitting(copy, unvisited)))][::-1]
            if end := next((each for each in reached if each.id not in pairs), None):
                chain: _Moves = end.id, copy, moves
                while chain:
                    original_id, pairs[original_id], chain = chain
                unvisited = by_time.copy()
                break
            steps += [(pairs[each.id], (each.id, copy, moves)) for each in reached]
    return pairs


# A linked list of an original's id, its new copy, and the earlier moves.
_Moves = tuple[str, Call, "_Moves"] | None


def _time(record: Call) -> int:
    return record.time_ms
