"""The metrics that the Explore page can show for a group of calls."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial
from typing import Any, Literal

import msgspec

from tokenbook.render.money import DisplayCurrency
from tokenbook.web import formatting
from tokenbook.web.charts import Axis, Number

_FORMATTERS: dict[str, Callable[[Any], str]] = {
    "count": formatting.count,
    "tokens": formatting.compact,
    "share": formatting.percent,
    "ms": formatting.duration,
}


class Measure(msgspec.Struct, frozen=True):
    """A metric: how to read it from a group's figures, and how to display it."""

    title: str
    unit: Literal["usd", "count", "tokens", "share", "ms"]
    read: Callable[[Any], Number | None]
    # The field of Totals by which the largest groups are chosen.
    order: str = "calls"
    links_to_errors: bool = False

    @property
    def is_additive(self) -> bool:
        return self.unit in ("usd", "count", "tokens")

    def link(self, figures: Any) -> str:
        return formatting.errors_url(figures.link) if self.links_to_errors else str(figures.link)

    def maximum(self, groups: Iterable[Any]) -> Number:
        return max((self.read(group) or 0 for group in groups), default=0)

    def text(self, figures: Any, money: DisplayCurrency) -> str:
        value = self.read(figures)
        if self.unit == "usd":
            return money.text(None if value is None else Decimal(value))
        return _FORMATTERS[self.unit](value)

    def axis(self, money: DisplayCurrency) -> Axis:
        if self.unit == "usd":
            return Axis(partial(formatting.round_amount, money.sign), float(money.per_usd))
        format_tick = formatting.compact if self.unit == "count" else _FORMATTERS[self.unit]
        return Axis(format_tick, min_step=0.001 if self.unit == "share" else 1)


def _ratio(part: int | None, whole: int | None) -> float | None:
    return part / whole if part is not None and whole else None


def _cache_rate(figures: Any) -> float | None:
    return _ratio(figures.cache_read_tokens, figures.input_tokens)


def _tokens(figures: Any) -> int | None:
    known = [n for n in (figures.input_tokens, figures.output_tokens) if n is not None]
    return sum(known) if known else None


def _percentile(title: str, field: str, rank: str) -> Measure:
    return Measure(f"{title}, {rank}", "ms", lambda f: getattr(getattr(f, field), rank, None))


COST = Measure("Cost", "usd", lambda f: f.cost_usd, "cost_nanos")
MEASURES = {
    "cost": COST,
    "calls": Measure("Calls", "count", lambda f: f.calls),
    "tokens": Measure("Tokens", "tokens", _tokens, "input_tokens"),
    "input_tokens": Measure("Input tokens", "tokens", lambda f: f.input_tokens, "input_tokens"),
    "output_tokens": Measure("Output tokens", "tokens", lambda f: f.output_tokens, "output_tokens"),
    "cache_rate": Measure("Cache hit rate", "share", _cache_rate, "input_tokens"),
    "errors": Measure("Errors", "count", lambda f: f.errors, "errors", links_to_errors=True),
    "error_rate": Measure("Error rate", "share", lambda f: _ratio(f.errors, f.calls)),
    "subscription_worth": Measure(
        "Subscription list value", "usd", lambda f: f.subscription_list_usd, "subscription_nanos"
    ),
    **{
        f"{name}_{rank}": _percentile(formatting.title(name), f"{name}_ms", rank)
        for name in ("latency", "first_token")
        for rank in ("p50", "p95", "p99")
    },
}
