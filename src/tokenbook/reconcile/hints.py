"""The user's options for reading a bill file or a typed total."""

from datetime import date, timedelta
from decimal import Decimal
from typing import Literal

import msgspec

from tokenbook.model.errors import InputError

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]
VatTreatment = Literal["included", "excluded"]
Days = tuple[date, date]  # Both inclusive.
# The first day, and the day after the last.
DayRange = tuple[date, date]
SpanMs = tuple[int, int]


class BillHints(msgspec.Struct, frozen=True, kw_only=True):
    """Facts that a file may leave out or leave ambiguous, such as its currency or date order."""

    # The period in the provider's days, both inclusive. It applies to amounts that have no date.
    since: date | None = None
    until: date | None = None
    # Whether a dated file covers that whole period, even if its first or last days have no rows.
    whole_period: bool = False
    currency: str | None = None
    # Units of the currency for one US dollar.
    rate: Decimal | None = None
    vat: VatTreatment | None = None
    vat_percent: Decimal | None = None
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    sheet: str | None = None
    amount_column: str | None = None
    # The projects that belong to the provider's other accounts.
    other_projects: frozenset[str] = frozenset()

    def require_period(self, reason: str) -> DayRange:
        """Return the period. If there is none, the error starts with `reason`."""
        if not (self.since and self.until):
            fix = "Pass the period with --since and --until, as in --since 2026-12 --until 2026-12."
            raise InputError(f"{reason}. {fix}")
        check_day_order(self.since, self.until)
        return self.since, self.until + timedelta(1)


def check_day_order(since: date, until: date) -> None:
    if until < since:
        raise InputError(f"The period ends ({until}) before it begins ({since}).")
