"""A provider's bill, in terms that are the same wherever it came from."""

from collections.abc import Collection
from datetime import UTC, date, timedelta, tzinfo
from decimal import Decimal
from typing import Literal
from zoneinfo import ZoneInfo

import msgspec

from tokenbook.model.periods import day_start_ms, from_ms
from tokenbook.providers.registry import provider_named

# `usage` is what replies show and the ledger prices. `other` is what they do not: storage,
# containers, adjustments. A credit is negative. Prepaid top-ups are not lines at all.
BillCategory = Literal["usage", "other", "tax", "credit"]
# How the settings name what belongs to no project, such as Anthropic's default workspace.
NO_PROJECT = "default"
# A call may be billed on the other side of midnight: by how much clocks differ, and how long a
# call that was not timed is taken to last.
SKEW_MS, UNTIMED_MS = 60_000, 10 * 60_000


def billing_zone(provider: str) -> tzinfo:
    """Whose midnight cuts the provider's days and invoice months."""
    zone = provider_named(provider).billing_zone
    return UTC if zone == "UTC" else ZoneInfo(zone)


def billing_day(provider: str, time_ms: int) -> date:
    return from_ms(time_ms).astimezone(billing_zone(provider)).date()


def billing_period(provider: str, since: date, until: date) -> tuple[int, int]:
    """The start and the end of the provider's days from `since` to `until`, both included."""
    zone = billing_zone(provider)
    return day_start_ms(since, zone), day_start_ms(until + timedelta(days=1), zone)


def days_text(provider: str, start_ms: int, end_ms: int) -> str:
    first, last = billing_day(provider, start_ms), billing_day(provider, end_ms - 1)
    return str(first) if first == last else f"{first} to {last}"


def first_unfinished_ms(provider: str, settled_ms: int, start_ms: int, end_ms: int) -> int | None:
    """A period's `open_from_ms`, if the provider has told all that happened before `settled_ms`."""
    first_open = day_start_ms(billing_day(provider, settled_ms), billing_zone(provider))
    return None if first_open >= end_ms else max(first_open, start_ms)


def covers_project(project: str | None, own: Collection[str], others: Collection[str] = ()) -> bool:
    """An account covers the projects that it names, or else all that no other account names."""
    name = project or NO_PROJECT
    return name in own if own else name not in others


class BillLine(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """An amount, a count, or both. What the source does not say is None."""

    # One of the provider's days, or a longer period where the source has no days. End excluded.
    start_ms: int
    end_ms: int
    # The provider's own words.
    item: str
    category: BillCategory = "usage"
    # In the provider's API spelling, and with the kinds and tiers of the ledger's charge lines.
    model: str | None = None
    kind: str | None = None
    tier: str | None = None
    # In the unit of a charge line of this kind: single tokens, pages, searches.
    quantity: int | None = None
    requests: int | None = None
    # None in a line of counts alone.
    cost_nanos: int | None = None
    # Before discounts.
    list_nanos: int | None = None
    # The amount as it was billed, if not in dollars.
    currency: str | None = None
    amount: Decimal | None = None
    # A project or a workspace.
    project: str | None = None
    # As in 2026-12, where the line is on another month's invoice than that of its day.
    invoice_month: str | None = None


class Bill(msgspec.Struct, frozen=True, kw_only=True):
    """All that one source says of a period. A day in it with no line cost nothing.

    Costs and counts are kept apart, since they come from different reports and files. A line of
    `costs` may have a quantity too; where the two differ, that is what the amount is for.
    """

    provider: str
    account: str
    holds: Literal["costs", "counts"]
    # For people: "OpenAI's costs API", or a file's name.
    source: str
    start_ms: int
    end_ms: int
    lines: tuple[BillLine, ...]
    obtained_ms: int
    # The provider had not finished the time from here on. None if it had finished all of it.
    open_from_ms: int | None = None
    # What a reader should know: rows that were left out, or something that had to be assumed.
    notes: tuple[str, ...] = ()

    def overlaps(self, other: "Bill") -> bool:
        return other.start_ms < self.end_ms and self.start_ms < other.end_ms

    @property
    def is_total(self) -> bool:
        """Whether it has amounts for usage, and none of them for a single day."""
        spans = {(line.start_ms, line.end_ms) for line in self.lines if line.category == "usage"}
        return (
            self.holds == "costs"
            and bool(spans)
            and all(
                billing_day(self.provider, start_ms) < billing_day(self.provider, end_ms - 1)
                for start_ms, end_ms in spans
            )
        )
