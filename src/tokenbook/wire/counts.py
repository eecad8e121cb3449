"""Checks token counts and splits them into billable items, for every format's usage reader."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from tokenbook.model.call import TOKEN_FIELDS
from tokenbook.model.usage import Usage, UsageItem

MAX_COUNT = 10**9
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_COUNT)]
Parts = Mapping[str, int | None]
_NO_PARTS: Parts = {}


class InvalidCounts(Exception):
    """The counts cannot all be true. `unaffected` holds those that are still reliable."""

    unaffected = Usage()


class NoCounts(Exception):
    """There is a usage object, but nothing in it to bill by."""


def split(kind: str, total: int, parts: Parts, context: int, model: str | None) -> list[UsageItem]:
    """Return an item for each part of `total`, and an item of `kind` for the remainder."""
    if not any(parts.values()):
        return [UsageItem(kind, total, context, model)] if total else []
    items = []
    rest = total
    for name, count in parts.items():
        if count:
            rest -= count
            items.append(UsageItem(name, count, context, model))
    if rest < 0:
        named = " + ".join(f"{item.quantity} {item.kind}" for item in items)
        raise InvalidCounts(f"{named} tokens cannot be part of {total} {kind} tokens")
    if rest:
        items.insert(0, UsageItem(kind, rest, context, model))
    return items


def token_usage(
    input_tokens: int | None,
    input_parts: Parts,
    output_tokens: int | None,
    output_parts: Parts = _NO_PARTS,
    reasoning_tokens: int | None = None,
    *,
    total: int | None = None,
    fees: Parts | None = None,
    model: str | None = None,
    lower_bound_reason: str | None = None,
    assumption: str | None = None,
) -> Usage:
    """Build usage from totals that include their parts. The parts must not overlap each other.

    `total` is the response's own sum of input and output, which the counts are checked against.
    """
    if total:
        lower_bound_reason = _check_total(total, input_tokens, output_tokens)
    if input_tokens is None and output_tokens is None:
        raise NoCounts
    items = []
    context = input_tokens or 0
    cache_read = cache_write = None
    if input_tokens is None:
        lower_bound_reason = "the response has no input count"
    else:
        try:
            items = split("input", input_tokens, input_parts, context, model)
        except InvalidCounts as error:
            has_writes = any(n for kind, n in input_parts.items() if kind.startswith("cache_write"))
            writes = None if has_writes else 0
            error.unaffected = Usage((), None, None, writes, output_tokens, reasoning_tokens)
            raise
        cache_read = cache_write = 0
        for item in items:
            if "cache_read" in item.kind:
                cache_read += item.quantity
            elif "cache_write" in item.kind:
                cache_write += item.quantity
    if output_tokens is None:
        lower_bound_reason = "the response has no output count"
    elif reasoning_tokens and reasoning_tokens > output_tokens:
        raise InvalidCounts(
            f"{reasoning_tokens} reasoning tokens cannot be part of {output_tokens} output tokens"
        )
    else:
        items += split("output", output_tokens, output_parts, context, model)
    if fees:
        items += [UsageItem(kind, count, 0, model) for kind, count in fees.items() if count]
    counts = input_tokens, cache_read, cache_write, output_tokens, reasoning_tokens
    return Usage(tuple(items), *counts, lower_bound_reason, assumption)


def usage_items(by_kind: Parts) -> tuple[UsageItem, ...]:
    return tuple(UsageItem(kind, count) for kind, count in by_kind.items() if count)


def combine(first: Usage, second: Usage) -> Usage:
    """Add up the usage of two parts of one call."""

    def add(field: str) -> int | None:
        counts = [getattr(first, field), getattr(second, field)]
        return None if counts == [None, None] else sum(filter(None, counts))

    return Usage(
        items=first.items + second.items,
        lower_bound_reason=first.lower_bound_reason or second.lower_bound_reason,
        assumption=first.assumption or second.assumption,
        **{field: add(field) for field in TOKEN_FIELDS},
    )


def _check_total(total: int, input_tokens: int | None, output_tokens: int | None) -> str | None:
    """Compare the counts with the response's own total. Return a note if they fall short of it."""
    counted = (input_tokens or 0) + (output_tokens or 0)
    if total < counted:
        raise InvalidCounts(f"the counts add up to {counted}, more than the stated total {total}")
    rest = total - counted
    return f"{rest} tokens of the stated total are unexplained" if rest else None


def largest_count(*values: Any) -> int | None:
    """Some providers accept a count as text or as a fraction, so those are read too."""
    largest = 0
    for value in values:
        if value is not None:
            with suppress(TypeError, ValueError, OverflowError):
                largest = max(largest, int(float(value)))
    return min(largest, MAX_COUNT) or None
