"""A provider's bill, in terms that are the same wherever it came from."""

from datetime import UTC, tzinfo
from decimal import Decimal
from typing import Literal
from zoneinfo import ZoneInfo

import msgspec

from tokenbook.core.providers import GOOGLE_HOSTS

# `usage` is what replies show and the ledger prices. `other` is what they do not: storage,
# containers, adjustments. A credit is negative. Prepaid top-ups are not lines at all.
Category = Literal["usage", "other", "tax", "credit"]


def billing_zone(provider: str) -> tzinfo:
    """Whose midnight cuts the provider's days and invoice months."""
    if provider in GOOGLE_HOSTS:
        return ZoneInfo("America/Los_Angeles")
    return ZoneInfo("Asia/Seoul") if provider == "upstage" else UTC


class BillLine(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """An amount, a count, or both. What the source does not say is None."""

    # One of the provider's days, or a longer period where the source has no days. End excluded.
    start_ms: int
    end_ms: int
    # The provider's own words.
    item: str
    category: Category = "usage"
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


class Bill(msgspec.Struct, frozen=True, kw_only=True):
    """All that one source says of a period. A day in it with no line cost nothing.

    Costs and counts are kept apart, since they come from different reports and files. A line of
    `costs` may have a quantity too; `counts` is then the better witness of tokens where it exists.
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
