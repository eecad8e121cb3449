"""A budget as the settings give it."""

import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, ClassVar, Literal, cast

import msgspec
from msgspec.structs import force_setattr

from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX, parse_dimension
from tokenbook.model.errors import InputError
from tokenbook.model.money import to_nanos
from tokenbook.model.periods import DAY_MS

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


class BodySettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {
        "bodies": "a table headed [bodies]",
        "store": "store = true",
        "features": 'features = ["support-chat"], in brackets',
        "max_kb": "max_kb = 256, from 1 to 16384",
        "keep_days": "keep_days = 7",
        "prefix_hashes": "prefix_hashes = false",
    }

    store: bool = False
    # None is every call, tagged or not.
    features: frozenset[str] | None = None
    # For one call's prompt and answer together.
    max_kb: Annotated[int, msgspec.Meta(ge=1, le=16_384)] = 256
    keep_days: Decimal = Decimal(7)
    prefix_hashes: bool = True

    def __post_init__(self) -> None:
        if not (self.keep_days.is_finite() and 0 < self.keep_days <= 3660):
            raise ValueError(
                "`keep_days` must be above 0 and at most 3660. Write it like keep_days = 7"
            )

    @property
    def keep_ms(self) -> int:
        return int(self.keep_days * DAY_MS)

    def stores(self, feature: str | None) -> bool:
        return self.store and (self.features is None or feature in self.features)


RuleName = Literal[
    "threshold", "refusal", "forecast", "spike", "errors", "unpriced", "gap", "silence", "digest"
]
_Count = Annotated[int, msgspec.Meta(gt=0, le=10_000)]


class AlertSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {
        "alerts": "a table headed [alerts]",
        "notify": 'notify = ["json://127.0.0.1:9001/hook"], in brackets',
        "off": 'off = ["spike"], from threshold, refusal, forecast, spike, errors, unpriced, gap, '
        "silence and digest",
        "burst": "burst = 10",
        "forecast_percent": "forecast_percent = 100, in whole percent",
        "spike_factor": "spike_factor = 3",
        "spike_min_usd": "spike_min_usd = 2",
        "errors_percent": "errors_percent = 20, in whole percent",
        "errors_min_calls": "errors_min_calls = 10",
        "errors_minutes": "errors_minutes = 15, up to 1440",
        "unpriced_min_calls": "unpriced_min_calls = 1",
        "gap_min_usd": "gap_min_usd = 1",
        "silence_hours": "silence_hours = 12, up to 72",
        "digest": 'digest = "daily" or "weekly"',
        "digest_hour": "digest_hour = 8, from 0 to 23",
    }

    notify: tuple[str, ...] = ()
    off: tuple[RuleName, ...] = ()
    # How many alerts a day one subject may raise at once, before it is held to one an hour.
    burst: _Count = 10
    forecast_percent: _Count = 100
    spike_factor: Decimal = Decimal(3)
    spike_min_usd: Decimal = Decimal(2)
    errors_percent: Annotated[int, msgspec.Meta(gt=0, le=100)] = 20
    errors_min_calls: _Count = 10
    errors_minutes: Annotated[int, msgspec.Meta(gt=0, le=1440)] = 15
    unpriced_min_calls: _Count = 1
    gap_min_usd: Decimal = Decimal(1)
    silence_hours: Annotated[int, msgspec.Meta(gt=0, le=72)] = 12
    digest: Literal["daily", "weekly"] | None = None
    digest_hour: Annotated[int, msgspec.Meta(ge=0, le=23)] = 8

    def __post_init__(self) -> None:
        for name, least in (("spike_factor", 1), ("spike_min_usd", 0), ("gap_min_usd", 0)):
            value = getattr(self, name)
            if not (value.is_finite() and least <= value <= 10**9):
                raise ValueError(
                    f"`{name}` must be from {least} to a billion. Write {self.EXAMPLES[name]}"
                )
        for number, url in enumerate(self.notify, 1):
            if not re.match(r"[a-zA-Z0-9]{1,32}://", url):
                raise ValueError(
                    f"`notify` #{number} is not an Apprise URL. Write {self.EXAMPLES['notify']}"
                )

    def __repr__(self) -> str:
        # The URLs hold secrets.
        return f"AlertSettings({len(self.notify)} channels)"


BudgetPeriod = Literal["day", "week", "month", "total"]
Conditions = dict[str, str | int | tuple[str | int, ...]]

MAX_LIMIT_USD = 10**9
_PER = ("user", "feature", "session", "key", "provider", "account")
_KNOWN_AFTERWARDS = (
    "status", "finish_reason", "error", "usage_status", "cost_status", "list_status",
)  # fmt: skip


def checked_limit_nanos(limit_usd: Decimal) -> int:
    if not (limit_usd.is_finite() and 0 <= limit_usd <= MAX_LIMIT_USD):
        raise InputError(f"a limit must be from 0 to {MAX_LIMIT_USD:,} dollars. Write it like 2.5")
    return to_nanos(limit_usd)


def parse_limit_nanos(text: str) -> int:
    try:
        return checked_limit_nanos(Decimal(text.strip().removeprefix("$")))
    except InvalidOperation:
        raise InputError(f"the limit {text[:40]!r} is no amount. Write it like 2.5") from None


class Budget(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {
        "budgets": "a table headed [[budgets]], with two brackets",
        "name": 'name = "per-user"',
        "limit_usd": "limit_usd = 5",
        "period": 'period = "day", "week", "month" or "total"',
        "per": 'per = "user", "feature", "session", "key" or "tag:NAME"',
        "where": 'where = { feature = "chat" }, and a tag as { "tag:team" = "search" }',
        "unless": 'unless = { feature = "evals" }',
        "action": 'action = "alert" or "block"',
        "thresholds": "thresholds = [50, 80, 100], in whole percent",
    }

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=100)]
    limit_usd: Decimal
    period: BudgetPeriod
    per: str | None = None
    # After loading, each name is a dimension and each value a tuple of texts.
    where: Conditions = {}
    unless: Conditions = {}
    action: Literal["alert", "block"] = "alert"
    thresholds: tuple[Annotated[int, msgspec.Meta(gt=0, le=10_000)], ...] = (50, 80, 100)

    def __post_init__(self) -> None:
        checked_limit_nanos(self.limit_usd)
        if self.per is not None:
            per = _dimension("per", self.per)
            if per not in _PER and not per.startswith(TAG_PREFIX):
                raise ValueError(f"`per` cannot be {per}. Write {self.EXAMPLES['per']}")
            force_setattr(self, "per", per)
        for name in ("where", "unless"):
            force_setattr(self, name, self._checked(name))

    @property
    def limit_nanos(self) -> int:
        return to_nanos(self.limit_usd)

    def conditions(self) -> list[tuple[str, tuple[str, ...], bool]]:
        """Each dimension with its values, and whether calls that have one are left out."""
        given = [(*c, False) for c in self.where.items()] + [
            (*c, True) for c in self.unless.items()
        ]
        return sorted(cast(list[tuple[str, tuple[str, ...], bool]], given))

    def _checked(self, setting: str) -> Conditions:
        checked: Conditions = {}
        for name, given in getattr(self, setting).items():
            dimension = _dimension(setting, name)
            if dimension in PERIOD_DIMENSIONS or dimension == "billing":
                raise ValueError(
                    f"`{setting}` cannot name {dimension}. A budget counts one period's spend"
                )
            if dimension in _KNOWN_AFTERWARDS and self.action == "block":
                raise ValueError(
                    f"a call's {dimension} is not known until it has been sent. Take it out of "
                    f'`{setting}`, or write action = "alert"'
                )
            values = tuple(map(str, given if isinstance(given, tuple) else (given,)))
            if not values or dimension in checked:
                raise ValueError(
                    f"`{setting}` must give {dimension} once, with a value. "
                    'For several, write them like ["a", "b"]'
                )
            checked[dimension] = values
        return checked


def _dimension(setting: str, name: str) -> str:
    try:
        return parse_dimension(name)
    except InputError as error:
        raise ValueError(f"in `{setting}`, {str(error).removesuffix('.')}") from None


class HoldSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a hold takes for the parts of a call that its request does not bound."""

    output_tokens: Annotated[int, msgspec.Meta(gt=0, le=10**7)] = 8192
    unseen_input_tokens: Annotated[int, msgspec.Meta(ge=0, le=10**8)] = 32_000
