"""A budget as the settings give it."""

from decimal import Decimal, InvalidOperation
from typing import Annotated, ClassVar, Literal, cast

import msgspec
from msgspec.structs import force_setattr

from tokenbook.model.dimensions import PERIODS, TAG_PREFIX, dimension_named
from tokenbook.model.errors import InputError
from tokenbook.model.money import to_nanos

Period = Literal["day", "week", "month", "total"]
Conditions = dict[str, str | int | tuple[str | int, ...]]

MAX_LIMIT_USD = 10**9
_PER = ("user", "feature", "session", "key", "provider", "account")
_KNOWN_AFTERWARDS = (
    "status", "finish_reason", "error", "usage_status", "cost_status", "list_status",
)  # fmt: skip


def limit_nanos(limit_usd: Decimal) -> int:
    if not (limit_usd.is_finite() and 0 <= limit_usd <= MAX_LIMIT_USD):
        raise InputError(f"a limit must be from 0 to {MAX_LIMIT_USD:,} dollars. Write it like 2.5")
    return to_nanos(limit_usd)


def limit_written(text: str) -> int:
    try:
        return limit_nanos(Decimal(text.strip().removeprefix("$")))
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
    period: Period
    per: str | None = None
    # After loading, each name is a dimension and each value a tuple of texts.
    where: Conditions = {}
    unless: Conditions = {}
    action: Literal["alert", "block"] = "alert"
    thresholds: tuple[Annotated[int, msgspec.Meta(gt=0, le=10_000)], ...] = (50, 80, 100)

    def __post_init__(self) -> None:
        limit_nanos(self.limit_usd)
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
            if dimension in PERIODS or dimension == "billing":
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
        return dimension_named(name)
    except InputError as error:
        raise ValueError(f"in `{setting}`, {str(error).removesuffix('.')}") from None


class HoldSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a hold takes for the parts of a call that its request does not bound."""

    output_tokens: Annotated[int, msgspec.Meta(gt=0, le=10**7)] = 8192
    unseen_input_tokens: Annotated[int, msgspec.Meta(ge=0, le=10**8)] = 32_000
