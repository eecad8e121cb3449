"""What a bill's file, or a typed total, cannot say for itself."""

from datetime import date, timedelta
from decimal import Decimal
from typing import Literal

import msgspec

from tokenbook.model.errors import InputError

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]
VatTreatment = Literal["included", "excluded"]
# The first day, and the day after the last.
Days = tuple[date, date]


class BillHints(msgspec.Struct, frozen=True, kw_only=True):
    # Both inclusive, in the provider's days. They date whatever has no dates of its own.
    since: date | None = None
    until: date | None = None
    # A file with dates covers that whole period too, though its first or last days have no rows.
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
    # Those that the provider's other accounts cover.
    other_projects: frozenset[str] = frozenset()

    def period(self, why: str) -> Days:
        if not (self.since and self.until):
            raise InputError(
                f"{why}. Pass the period with --since and --until, "
                "as in --since 2026-12 --until 2026-12."
            )
        if self.until < self.since:
            raise InputError(f"The period ends ({self.until}) before it begins ({self.since}).")
        return self.since, self.until + timedelta(1)
