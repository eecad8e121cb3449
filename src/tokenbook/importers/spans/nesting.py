"""Tells a call from a span that only repeats the calls inside it.

A framework and the SDK under it can each make a span for one call. A span ends, and so is sent, no
later than those around it: what is inside a span is known by the time that it comes.
"""

from collections import OrderedDict
from graphlib import CycleError, TopologicalSorter

import msgspec

from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.wire.otlp import Span

MAX_OPEN_SPANS = 50_000


class _Seen(msgspec.Struct, frozen=True, gc=False):
    reply_id: str | None
    # The output, since libraries differ on what the input includes. None where there is no usage.
    tokens: int | None


def inner_first(spans: list[Span]) -> list[Span]:
    by_key = {(span.trace_id, span.span_id): span for span in spans}
    order: TopologicalSorter[tuple[str, str]] = TopologicalSorter(dict.fromkeys(by_key, ()))
    for key, span in by_key.items():
        order.add((span.trace_id, span.parent_id), key)
    try:
        return [by_key[key] for key in order.static_order() if key in by_key]
    except CycleError:
        raise InputError("a span is its own ancestor") from None


class Nesting:
    def __init__(self) -> None:
        # The calls inside each span, by their span ids, so that a second delivery changes nothing.
        self._inside: OrderedDict[tuple[str, str], dict[str, _Seen]] = OrderedDict()

    def counts(self, span: Span, call: Call | None) -> bool:
        """Whether `call` is to be recorded. Give it every span, the inner ones first."""
        inside = self._inside.get((span.trace_id, span.span_id), {})
        seen = _Seen(call.response_id, call.output_tokens or call.input_tokens) if call else None
        if seen is None or _repeats(seen, list(inside.values())):
            self._tell_parent(span, inside)
            # Two accounts of one reply are merged, and the outer one may know more.
            replies = [each.reply_id for each in inside.values()]
            return bool(seen and seen.reply_id and replies == [seen.reply_id])
        self._tell_parent(span, inside | {span.span_id: seen})
        return True

    def _tell_parent(self, span: Span, calls: dict[str, _Seen]) -> None:
        if calls and span.parent_id:
            key = span.trace_id, span.parent_id
            self._inside.setdefault(key, {}).update(calls)
            self._inside.move_to_end(key)
            if len(self._inside) > MAX_OPEN_SPANS:
                self._inside.popitem(last=False)


def _repeats(outer: _Seen, inside: list[_Seen]) -> bool:
    if outer.tokens is None:
        return bool(inside)
    counted = [each for each in inside if each.tokens is not None]
    if outer.reply_id and any(each.reply_id == outer.reply_id for each in counted):
        return True
    tokens = [each.tokens or 0 for each in counted]
    # It may add up the calls inside it, or give the last of several tries.
    return bool(tokens) and outer.tokens in (sum(tokens), tokens[-1])
