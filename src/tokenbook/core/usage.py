"""What a call used, in terms that are the same for every provider."""

from typing import Literal

import msgspec

UsageStatus = Literal["final", "partial", "pending", "missing", "invalid", "none"]
CostStatus = Literal["priced", "estimated", "partial", "unknown"]

STANDARD_TIER = "standard"
TOKENS_PER_RATE = 1_000_000
_TOKEN_KINDS = ("input", "cache_", "output")


def is_token_kind(kind: str) -> bool:
    """Token kinds are quoted per million and follow tiers. The rest are flat fees per use."""
    return kind.startswith(_TOKEN_KINDS)


class Item(msgspec.Struct, frozen=True, gc=False):
    """A billable quantity. The items of one call never overlap, so each is priced once."""

    kind: str
    quantity: int
    # The size of the prompt that this belongs to, which decides long-context rates.
    context_tokens: int = 0
    # Set only where this part ran on another model than the call's.
    model: str | None = None


class Usage(msgspec.Struct, frozen=True, gc=False):
    """Totals for people, and items for pricing. A count that is not known is None."""

    items: tuple[Item, ...] = ()
    input_tokens: int | None = None  # Includes cache reads and writes.
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None  # Includes reasoning.
    reasoning_tokens: int | None = None
    # Why the counts are only a lower bound.
    unproved: str | None = None
    # What had to be assumed to split them into items.
    assumption: str | None = None
