"""The `[[prices]]` entries under which the ledger would cost what the provider charged."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from decimal import Context, Decimal
from fractions import Fraction
from itertools import pairwise

import msgspec

from tokenbook.config.prices import MAX_RATE_DECIMALS, Rates
from tokenbook.ledger.account_totals import AccountLedger, BandTotal
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.periods import DAY_MS, from_ms
from tokenbook.model.usage import STANDARD_TIER, is_token_kind, unit_of
from tokenbook.pricing.book import PriceBook, PricingInput
from tokenbook.pricing.cards import Band, RateCard
from tokenbook.pricing.lookup import PriceMatch
from tokenbook.pricing.tariff import PricingTerms, build_tariff
from tokenbook.reconcile.gap.cells import Cell
from tokenbook.reconcile.gap.model_matching import wider_kinds
from tokenbook.reconcile.gap.periods import Period
from tokenbook.reconcile.gap.rates import SAME, Ratio

# A rate that changes more often than this is no price that could be written down.
_MOST_CHANGES = 3
_NO_THRESHOLD = 2**62
_DIGITS = 12
_PLAIN = STANDARD_TIER, False

KindAndTier = tuple[str, str]


class _Mean(msgspec.Struct):
    """A ratio or a rate, from sums that rounding may have moved by up to `slack`."""

    amount: Fraction = Fraction(0)
    base: Fraction | int = 0
    slack: Fraction | int = 0

    def add(self, amount: Fraction, base: Fraction | int, slack: Fraction | int) -> None:
        self.amount += amount
        self.base += base
        self.slack += slack

    @property
    def value(self) -> Fraction:
        return self.amount / self.base

    @property
    def error(self) -> Fraction:
        return Fraction(self.slack, self.base)


class _Run(msgspec.Struct):
    """Days on which one model's rates stood in the same ratios to ours."""

    start_ms: int
    end_ms: int
    ratios: dict[KindAndTier, _Mean] = {}

    def admits(self, day: Mapping[KindAndTier, _Mean]) -> bool:
        pairs = [(self.ratios[key], mean) for key, mean in day.items() if key in self.ratios]
        # Values that are within their errors of each other, with no division.
        return all(
            abs(a.amount * b.base - b.amount * a.base) <= a.slack * b.base + b.slack * a.base
            for a, b in pairs
        )


def shortest(value: Fraction, error: Fraction) -> Decimal:
    """The number with the fewest digits that is within `error` of the value."""
    for digits in range(1, _DIGITS + 1):
        number = Context(prec=digits).divide(value.numerator, value.denominator)
        if abs(Fraction(number) - value) <= error:
            break
    plain = round(number, MAX_RATE_DECIMALS) if number < 1 else number
    return Decimal(f"{plain.normalize():f}")


def price_lines(ratios: Mapping[Cell, Ratio], ledger: AccountLedger, book: PriceBook) -> list[str]:
    days: dict[str, dict[Period, dict[KindAndTier, _Mean]]] = defaultdict(dict)
    for cell, ratio in sorted(ratios.items(), key=lambda pair: pair[0].period.start_ms):
        base = cell.ledger_nanos
        mean = _Mean(base * ratio.value, base, cell.slack_nanos)
        for charge in cell.charges:
            if charge.model and charge.cost_nanos > 0:
                days[charge.model].setdefault(cell.period, {})[charge.kind, charge.tier] = mean
    entries = []
    for model, periods in sorted(days.items()):
        runs = _runs(periods)
        if len(runs) <= _MOST_CHANGES + 1:
            for run, dates in zip(runs, _dates(runs), strict=True):
                if any(mean.value != SAME for mean in run.ratios.values()):
                    entries.append("\n".join(_entry(model, run, dates, ledger, book)))
    return entries


def _dates(runs: list[_Run]) -> Iterator[dict[str, date]]:
    """Prices change at midnight in UTC, so a change takes the one nearest the provider's."""
    first, *changes = [from_ms(runs[0].start_ms).date()] + [
        from_ms(run.start_ms + DAY_MS // 2).date() for run in runs[1:]
    ]
    for since, following in pairwise([first, *changes]):
        yield {"from": since, "until": following - timedelta(1)}
    yield {"from": changes[-1] if changes else first}


def _runs(periods: Mapping[Period, dict[KindAndTier, _Mean]]) -> list[_Run]:
    runs: list[_Run] = []
    for period, day in periods.items():
        if not (runs and runs[-1].admits(day)):
            runs.append(_Run(period.start_ms, period.end_ms))
        runs[-1].end_ms = period.end_ms
        for key, mean in day.items():
            runs[-1].ratios.setdefault(key, _Mean()).add(mean.amount, mean.base, mean.slack)
    return runs


def _entry(
    model: str, run: _Run, dates: Mapping[str, date], ledger: AccountLedger, book: PriceBook
) -> Iterator[str]:
    def listed(tier: str) -> list[tuple[int, Decimal]]:
        """Each band's threshold and input rate, as the model is priced now."""
        terms = PricingTerms(ledger.provider, tier, account=ledger.account)
        tariffs = book.tariffs(model, PricingInput((), "final", model, run.start_ms, terms))
        bands = [band for tariff in tariffs for band in tariff.bands]
        return [(above, rates["input"].usd) for above, rates in bands if "input" in rates]

    above = max((threshold for threshold, _ in listed(STANDARD_TIER)), default=0)
    totals = ledger.band_totals(model, run.start_ms, run.end_ms, above or _NO_THRESHOLD)
    means: dict[tuple[str, str, bool], _Mean] = defaultdict(_Mean)
    for total in totals:
        kind = next((k for k in wider_kinds(total.kind) if k in Rates.__struct_fields__), None)
        if kind and (total.cost_nanos or kind == total.kind):
            ratio = run.ratios.get((total.kind, total.tier)) or _Mean(SAME, SAME)
            # Tiers and long prompts leave fees alone.
            band = (total.tier, bool(total.is_long)) if is_token_kind(kind) else _PLAIN
            sold = _surcharge(total, model, ledger.provider) * total.quantity / unit_of(kind)[0]
            slack = total.cost_nanos * ratio.error + 1
            means[(kind, *band)].add(total.cost_nanos * ratio.value, sold * NANOS_PER_USD, slack)
    tiers = {STANDARD_TIER: Decimal(1)}
    for tier in sorted({tier for _, tier, _ in means} - {STANDARD_TIER}):
        usual = dict(listed(tier)).get(0), dict(listed(STANDARD_TIER)).get(0)
        fallback = usual[0] / usual[1] if usual[0] and usual[1] else Decimal(1)
        tiers[tier] = _multiplier(tier, means) or fallback
    rates: dict[bool, dict[str, Decimal]] = {False: {}, True: {}}
    for (kind, tier, is_long), mean in sorted(means.items(), key=lambda pair: -pair[1].amount):
        share = Fraction(tiers[tier])
        rates[is_long].setdefault(kind, shortest(mean.value / share, mean.error / share))
    del tiers[STANDARD_TIER]
    # A JSON string is a TOML string too.
    yield f"[[prices]]\nprovider = {json.dumps(ledger.provider)}\nmodel = {json.dumps(model)}"
    yield from (f"{name} = {day}" for name, day in dates.items())
    yield from _pairs(rates[False] or rates[True])
    if tiers:
        yield f"tiers = {{ {', '.join(_pairs(tiers))} }}"
    if rates[True]:
        yield f"long_context = {{ above = {above}, {', '.join(_pairs(rates[True]))} }}"


def _pairs(numbers: Mapping[str, Decimal]) -> list[str]:
    return [f"{name} = {number:f}" for name, number in sorted(numbers.items())]


def _multiplier(tier: str, means: Mapping[tuple[str, str, bool], _Mean]) -> Decimal | None:
    """From the kind with the most spent on it, of those that the standard tier has too."""
    pairs = [
        (mean, standard)
        for (kind, its_tier, is_long), mean in means.items()
        if its_tier == tier and mean.amount
        if (standard := means.get((kind, STANDARD_TIER, is_long))) and standard.amount
    ]
    if not pairs:
        return None
    own, standard = max(pairs, key=lambda pair: pair[0].amount)
    value = own.value / standard.value
    return shortest(value, value * (own.slack / own.amount + standard.slack / standard.amount))


def _surcharge(total: BandTotal, model: str, provider: str) -> Fraction:
    """What a region or a completion window would multiply a written rate by."""
    card = RateCard("", (Band(0, {total.kind: Decimal(1)}),), configured=True)
    terms = PricingTerms(provider, None, total.region, total.completion_window)
    rate = build_tariff(PriceMatch(card, model, provider, model), terms).rate(total.kind, 0)
    return Fraction(rate.usd) if rate and rate.usd else SAME
