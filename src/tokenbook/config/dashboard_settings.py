"""What the `[dashboard]` table can say."""

import re
from decimal import Decimal
from typing import ClassVar

import msgspec

_LEAST_RATE, _MOST_RATE = Decimal("0.000001"), 10**9


class DashboardSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {
        "dashboard": "a table headed [dashboard]",
        "currency": 'currency = "KRW"',
        "rate": "rate = 1400",
    }

    # A second currency that pages can show, and how many of it make one US dollar.
    currency: str | None = None
    rate: Decimal | None = None

    def __post_init__(self) -> None:
        if self.currency is None and self.rate is None:
            return
        if not re.fullmatch("(?!USD)[A-Z]{3}", self.currency or ""):
            raise ValueError(
                "`currency` must be the code of a currency other than USD, in capitals. "
                f"Write {self.EXAMPLES['currency']}"
            )
        if not (self.rate and self.rate.is_finite() and _LEAST_RATE <= self.rate <= _MOST_RATE):
            raise ValueError(
                f"`rate` must be the number of {self.currency} to one US dollar. "
                f"Write it like {self.EXAMPLES['rate']}"
            )
