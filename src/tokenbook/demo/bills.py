"""What the providers billed, which is more than the ledger saw."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from functools import lru_cache

from tokenbook.demo.plan import SOLAR, UNLISTED
from tokenbook.model.bills import (
    Bill,
    BillCategory,
    BillLine,
    billing_day,
    billing_period,
    first_unfinished_ms,
)
from tokenbook.model.call import DEFAULT_ACCOUNT, Call
from tokenbook.model.periods import HOUR_MS
from tokenbook.model.usage import STANDARD_TIER

_SOURCES = {
    "openai": "OpenAI's costs API",
    "anthropic": "Anthropic's cost report",
    "gemini": "Google's billing export",
    "upstage": "upstage-usage.csv",
}
_DELAY_MS = 2 * HOUR_MS
_UNLISTED_NANOS_A_TOKEN = {"input": 4000, "output": 16_000}
_STORAGE_NANOS_A_DAY = 180_000_000
# Upstage has charged double for its model for this many days, and the price list has not heard.
_PRICE_RISE_DAYS = 35

# A day, a model, a kind and a tier.
_Heading = tuple[date, str | None, str, str]


def made_up_bills(served: Iterable[Call], now_ms: int) -> list[Bill]:
    """`served` is every call as its provider saw it: whole, and tracked or not."""
    day_of = lru_cache(maxsize=None)(lambda provider, hour: billing_day(provider, hour * HOUR_MS))
    sums: dict[str, dict[_Heading, list[int]]] = {n: defaultdict(lambda: [0, 0]) for n in _SOURCES}
    for call in served:
        if call.time_ms >= now_ms - _DELAY_MS:
            continue
        day = day_of(call.provider, call.time_ms // HOUR_MS)
        for line in call.charges:
            total = sums[call.provider][day, line.model, line.kind, call.tier or STANDARD_TIER]
            total[0] += line.quantity
            total[1] += line.cost_nanos or 0
    return [_bill(provider, totals, now_ms) for provider, totals in sums.items()]


def _bill(provider: str, totals: dict[_Heading, list[int]], now_ms: int) -> Bill:
    today = billing_day(provider, now_ms)
    lines = []
    usage_by_day: dict[date, int] = defaultdict(int)
    for (day, model, kind, tier), (quantity, listed) in totals.items():
        has_risen = model == SOLAR.name and day > today - timedelta(_PRICE_RISE_DAYS)
        nanos = listed * 2 if has_risen else listed
        if model == UNLISTED.name:
            nanos = quantity * _UNLISTED_NANOS_A_TOKEN[kind]
        usage_by_day[day] += nanos
        start_ms, end_ms = billing_period(provider, day, day)
        lines.append(
            BillLine(
                start_ms=start_ms,
                end_ms=end_ms,
                item=f"{model}, {kind.replace('_', ' ')}",
                model=model,
                kind=kind,
                tier=tier,
                quantity=quantity,
                cost_nanos=nanos,
            )
        )
    for day, usage_nanos in usage_by_day.items():
        start_ms, end_ms = billing_period(provider, day, day)
        lines += [
            BillLine(start_ms=start_ms, end_ms=end_ms, item=item, category=sort, cost_nanos=nanos)
            for item, sort, nanos in _extras(provider, usage_nanos)
        ]
    start_ms, end_ms = billing_period(provider, min(usage_by_day), today)
    return Bill(
        provider=provider,
        account=DEFAULT_ACCOUNT,
        holds="costs",
        source=_SOURCES[provider],
        start_ms=start_ms,
        end_ms=end_ms,
        lines=tuple(lines),
        obtained_ms=now_ms,
        open_from_ms=first_unfinished_ms(provider, now_ms - _DELAY_MS, start_ms, end_ms),
    )


def _extras(provider: str, usage_nanos: int) -> Iterator[tuple[str, BillCategory, int]]:
    if provider == "openai":
        yield "vector store storage", "other", _STORAGE_NANOS_A_DAY
    elif provider == "upstage":
        yield "VAT", "tax", usage_nanos // 10
