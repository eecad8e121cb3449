"""The one way to ask the ledger a question, and the totals that come back."""

from datetime import UTC, date, tzinfo

import msgspec

from tokenbook.core.errors import InputError


class Filter(msgspec.Struct, frozen=True):
    """Keeps the calls that have one of the values, or with `exclude` none. '' stands for null."""

    dimension: str
    values: tuple[str, ...]
    exclude: bool = False


class Query(msgspec.Struct, frozen=True):
    by: tuple[str, ...] = ()
    where: tuple[Filter, ...] = ()
    # Both inclusive.
    since: date | None = None
    until: date | None = None
    zone: tzinfo = UTC

    def __post_init__(self) -> None:
        if self.since and self.until and self.until < self.since:
            raise InputError(f"The period ends ({self.until}) before it begins ({self.since}).")

    @property
    def dimensions(self) -> set[str]:
        return {*self.by, *(condition.dimension for condition in self.where)}


class Totals(msgspec.Struct, frozen=True):
    """Sums over some calls. A `_known` field counts the calls that reported that figure."""

    calls: int = 0
    priced: int = 0
    estimated: int = 0
    partial: int = 0
    unknown: int = 0
    errors: int = 0
    cost_nanos: int = 0
    # No cost, but counted by budgets: the rest of the holds of calls that may have cost more.
    assumed_nanos: int = 0
    # Calls that cost nothing, and what they would have cost.
    free_calls: int = 0
    free_nanos: int = 0
    # Subscription use, its worth at list prices, and the calls whose worth is not sure.
    subscription_calls: int = 0
    subscription_nanos: int = 0
    subscription_estimated: int = 0
    subscription_partial: int = 0
    subscription_unknown: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    input_known: int = 0
    output_tokens: int = 0
    output_known: int = 0
    reasoning_tokens: int = 0
    reasoning_known: int = 0
    latency_ms: int = 0
    latency_known: int = 0
    first_token_ms: int = 0
    first_token_known: int = 0


Group = tuple[str | int | None, ...]
