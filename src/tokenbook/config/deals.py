"""`[[discounts]]` and `[[free]]`: what a user pays less for, or nothing."""

import re
from datetime import date
from decimal import Decimal
from fnmatch import fnmatchcase

import msgspec

from tokenbook.model.periods import from_ms


class Deal(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    provider: str
    account: str | None = None
    # May hold * for any text.
    model: str | None = None
    key: str | None = None
    since: date | None = msgspec.field(name="from", default=None)
    until: date | None = None

    def __post_init__(self) -> None:
        if self.since and self.until and self.until < self.since:
            raise ValueError("`until` is before `from`. Swap them")
        if self.key is not None and not re.fullmatch("[0-9a-f]{12}", self.key):
            raise ValueError(
                "`key` must be the key's fingerprint, never the key. "
                "`tokenbook report --by key` lists them"
            )

    def covers(
        self, provider: str, account: str, model: str | None, key: str | None, time_ms: int
    ) -> bool:
        return (
            self.provider in (provider, "*")
            and self.account in (account, None)
            and self.key in (key, None)
            and (self.model is None or fnmatchcase((model or "").lower(), self.model.lower()))
            and (self.since or date.min) <= from_ms(time_ms).date() <= (self.until or date.max)
        )


class Discount(Deal, frozen=True, kw_only=True):
    percent: Decimal

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.percent.is_finite() or not 0 < self.percent < 100:
            raise ValueError(f"`percent` is {self.percent}. Write 15 for a discount of 15%")
