"""Writes the `[[prices]]` entries with which the ledger would match a bill's rates."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import pairwise

import msgspec

from tokenbook.config.prices import Rates
from tokenbook.ledger.account_totals import AccountLedger, BandTotal
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.periods import DAY_MS, from_ms
from tokenbook.model.usage import STANDARD_TIER, is_token_kind, unit_of
from tokenbook.pricing.book import PriceBook, PricingInput
from tokenbook.pricing.cards import Band, PriceMatch, RateCard
from tokenbook.pricing.tariff import PricingTerms, build_tariff
from tokenbook.reconcile.gap.cells import GapCell, kind_and_parents
from tokenbook.reconcile.gap.periods import BillPeriod
from tokenbook.reconcile.gap.rates import (
    SAME_RATE,
    RateRatio,
    fits_ratio,
    shortest_decimal,
    simplest_ratio,
)

# A rate that changes more often than this is not a real price, and gets no entry.
_MAX_PRICE_CHANGES = 3
_NO_THRESHOLD = 2**62


class _Quotient(msgspec.Struct):
    """A ratio or a rate, kept as two sums. Rounding may have changed `amount` by up to `slack`."""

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


class _Ratio(_Quotient):
    """What the provider billed, divided by what the ledger has."""

    # The part of `slack` that comes from the ledger's own rounding.
    ledger_slack: int = 0
    # The lowest and highest value that each of the bill's amounts allows.
    bounds: list[tuple[Fraction, Fraction]] = []

    def include(self, other: "_Ratio") -> None:
        self.add(other.amount, other.base, other.slack)
        self.ledger_slack += other.ledger_slack
        self.bounds += other.bounds

    def narrowed(self) -> "_Ratio":
        """Return the simplest ratio that fits every amount. That is more precise than their sum."""
        value, error = self.value, self.error
        if self.bounds:
            lows, highs = zip(*self.bounds, strict=True)
            if (low := max(lows)) <= (high := min(highs)):
                value, error = (low + high) / 2, (high - low) / 2
        value, error = simplest_ratio(value, error)
        return _Ratio(value * self.base, self.base, error * self.base + self.ledger_slack)


_RatiosByKindAndTier = dict[tuple[str, str], _Ratio]
# The billed rate for each kind, tier and whether the prompt was long.
_BilledRates = dict[tuple[str, str, bool], _Quotient]


class _PriceRun(msgspec.Struct):
    """Consecutive periods in which a model's ratios stayed the same."""

    start_ms: int
    end_ms: int
    ratios: _RatiosByKindAndTier = {}

    def matches(self, ratios: _RatiosByKindAndTier) -> bool:
        pairs = [(self.ratios[key], ratio) for key, ratio in ratios.items() if key in self.ratios]
        # Each pair must be equal within its errors. Cross-multiplying avoids a division.
        return all(
            abs(a.amount * b.base - b.amount * a.base) <= a.slack * b.base + b.slack * a.base
            for a, b in pairs
        )


def price_entries(
    ratios: Mapping[GapCell, RateRatio], ledger: AccountLedger, prices: PriceBook
) -> list[str]:
    """Return the TOML entries with which the ledger would match the provider's charges."""
    by_model: dict[str, dict[BillPeriod, _RatiosByKindAndTier]] = defaultdict(dict)
    for cell, ratio in sorted(ratios.items(), key=lambda pair: pair[0].period.start_ms):
        billed = cell.ledger_nanos * ratio.value
        quotient = _Ratio(billed, cell.ledger_nanos, cell.slack_nanos, cell.ledger_slack_nanos)
        if cell.billed_quantity in (None, cell.quantity) and fits_ratio(cell, ratio.value, 2):
            own = Fraction(cell.billed_nanos, cell.ledger_nanos)
            quotient.bounds.append((own - quotient.error, own + quotient.error))
        for charge in cell.charges:
            if charge.model and charge.cost_nanos > 0:
                by_kind = by_model[charge.model].setdefault(cell.period, {})
                by_kind[charge.kind, charge.tier] = quotient
    entries = []
    for model, periods in sorted(by_model.items()):
        runs = _price_runs(periods)
        if len(runs) <= _MAX_PRICE_CHANGES + 1:
            for run, dates in zip(runs, _entry_dates(runs), strict=True):
                if any(ratio.value != SAME_RATE for ratio in run.ratios.values()):
                    entries.append("\n".join(_entry_lines(model, run, dates, ledger, prices)))
    return entries


def _entry_dates(runs: list[_PriceRun]) -> Iterator[str]:
    """Entries change at midnight UTC, so each change uses the one nearest to the provider's."""
    first = from_ms(runs[0].start_ms).date()
    starts = [first, *(from_ms(run.start_ms + DAY_MS // 2).date() for run in runs[1:])]
    for since, next_start in pairwise(starts):
        yield f"from = {since}\nuntil = {next_start - timedelta(1)}"
    yield f"from = {starts[-1]}"


def _price_runs(periods: Mapping[BillPeriod, _RatiosByKindAndTier]) -> list[_PriceRun]:
    runs: list[_PriceRun] = []
    for period, ratios in periods.items():
        if not (runs and runs[-1].matches(ratios)):
            runs.append(_PriceRun(period.start_ms, period.end_ms))
        runs[-1].end_ms = period.end_ms
        for key, ratio in ratios.items():
            runs[-1].ratios.setdefault(key, _Ratio()).include(ratio)
    for run in runs:
        run.ratios = {key: ratio.narrowed() for key, ratio in run.ratios.items()}
    return runs


def rates_by_threshold(
    prices: PriceBook,
    ledger: AccountLedger,
    model: str,
    time_ms: int,
    tier: str,
    kind: str = "input",
) -> dict[int, Decimal]:
    """Return a model's rate by context threshold, as the ledger would price it now."""
    terms = PricingTerms(ledger.provider, tier, account=ledger.account)
    tariffs = prices.tariffs(model, PricingInput((), "final", model, time_ms, terms))
    bands = [band for tariff in reversed(tariffs) for band in tariff.bands]
    return {above: rates[kind].usd for above, rates in bands if kind in rates}


def _entry_lines(
    model: str, run: _PriceRun, dates: str, ledger: AccountLedger, prices: PriceBook
) -> Iterator[str]:
    current_rates = partial(rates_by_threshold, prices, ledger, model, run.start_ms)
    above = max(current_rates(STANDARD_TIER), default=0)
    billed: _BilledRates = defaultdict(_Quotient)
    for total in ledger.band_totals(model, run.start_ms, run.end_ms, above or _NO_THRESHOLD):
        kind = next((k for k in kind_and_parents(total.kind) if k in Rates.__struct_fields__), None)
        if kind and (total.cost_nanos or kind == total.kind):
            ratio = run.ratios.get((total.kind, total.tier)) or _Quotient(SAME_RATE, 1)
            # Fees do not depend on the tier or on the prompt's length.
            is_fee = not is_token_kind(kind)
            band = (STANDARD_TIER, False) if is_fee else (total.tier, bool(total.is_long))
            units = _surcharge(total, model, ledger.provider) * total.quantity / unit_of(kind)[0]
            slack = total.cost_nanos * ratio.error + 1
            billed[(kind, *band)].add(total.cost_nanos * ratio.value, units * NANOS_PER_USD, slack)
    tiers = {STANDARD_TIER: Decimal(1)}
    for tier in sorted({tier for _, tier, _ in billed} - {STANDARD_TIER}):
        own, standard = (current_rates(name).get(0) for name in (tier, STANDARD_TIER))
        current = own / standard if own and standard else Decimal(1)
        tiers[tier] = _tier_multiplier(tier, billed) or current
    rates = _standard_rates(billed, tiers, partial(current_rates, STANDARD_TIER), above)
    exceptions = _tier_exceptions(billed, tiers, rates)
    del tiers[STANDARD_TIER]
    # A JSON string is also a valid TOML string.
    yield f"[[prices]]\nprovider = {json.dumps(ledger.provider)}\nmodel = {json.dumps(model)}"
    yield dates
    yield from _toml_pairs(rates[False] or rates[True])
    if tiers:
        yield f"tiers = {{ {', '.join(_toml_pairs(tiers))} }}"
    for tier, own_rates in exceptions.items():
        yield f"tier_rates.{tier} = {{ {', '.join(_toml_pairs(own_rates))} }}"
    if rates[True]:
        yield f"long_context = {{ above = {above}, {', '.join(_toml_pairs(rates[True]))} }}"


def _standard_rates(
    billed: _BilledRates,
    tiers: Mapping[str, Decimal],
    current_rates: Callable[[str], dict[int, Decimal]],
    above: int,
) -> dict[bool, dict[str, Decimal]]:
    """Return the standard tier's rates, by whether the prompt is long."""
    rates: dict[bool, dict[str, Decimal]] = {False: {}, True: {}}
    by_spend = sorted(billed.items(), key=lambda pair: -pair[1].amount)
    # A tier may leave cache rates as they are, so its bill says little about the standard ones.
    by_spend.sort(key=lambda pair: _is_cache(pair[0][0]) and pair[0][1] != STANDARD_TIER)
    for (kind, tier, is_long), rate in by_spend:
        factor, known, band = Fraction(tiers[tier]), rates[is_long], above if is_long else 0
        value, error = rate.value / factor, rate.error / factor
        if _is_cache(kind) and tier != STANDARD_TIER and (now := current_rates(kind).get(band)):
            old_input = current_rates("input").get(band)
            change = known["input"] / old_input if old_input and "input" in known else 1
            value, error = Fraction(now * change), Fraction(0)
        known.setdefault(kind, shortest_decimal(value, error))
    return rates


def _tier_exceptions(
    billed: _BilledRates, tiers: Mapping[str, Decimal], rates: dict[bool, dict[str, Decimal]]
) -> dict[str, dict[str, Decimal]]:
    """Return each tier's cache rates that are not its multiple of the standard ones."""
    exceptions: dict[str, dict[str, Decimal]] = defaultdict(dict)
    for (kind, tier, is_long), rate in sorted(billed.items(), key=lambda pair: pair[0]):
        standard = Fraction(rates[is_long][kind])
        differs = abs(rate.value - standard * Fraction(tiers[tier])) > 2 * rate.error
        if _is_cache(kind) and tier != STANDARD_TIER and standard and differs:
            to_short = Fraction(rates[False].get(kind, rates[is_long][kind])) / standard
            own = shortest_decimal(rate.value * to_short, rate.error * to_short)
            exceptions[tier].setdefault(kind, own)
    return exceptions


def _is_cache(kind: str) -> bool:
    return kind.startswith("cache_")


def _toml_pairs(numbers: Mapping[str, Decimal]) -> list[str]:
    return [f"{name} = {number:f}" for name, number in sorted(numbers.items())]


def _tier_multiplier(tier: str, billed: _BilledRates) -> Decimal | None:
    """Compare the tier with the standard one, on the shared uncached kind with the most spend."""
    pairs = [
        (rate, standard)
        for (kind, its_tier, is_long), rate in billed.items()
        if its_tier == tier and rate.amount and not _is_cache(kind)
        if (standard := billed.get((kind, STANDARD_TIER, is_long))) and standard.amount
    ]
    if not pairs:
        return None
    own, standard = max(pairs, key=lambda pair: pair[0].amount)
    value = own.value / standard.value
    error = value * (own.slack / own.amount + standard.slack / standard.amount)
    return shortest_decimal(value, error)


def _surcharge(total: BandTotal, model: str, provider: str) -> Fraction:
    """Return the factor that pricing applies to a configured rate for this region and window."""
    card = RateCard("", (Band(0, {total.kind: Decimal(1)}),), configured=True)
    terms = PricingTerms(provider, None, total.region, total.completion_window)
    rate = build_tariff(PriceMatch(card, model, provider, model), terms).rate(total.kind, 0)
    return Fraction(rate.usd) if rate and rate.usd else Fraction(1)
