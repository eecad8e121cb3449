"""The price book's rates that rest on no guess, in a form that is quick to price with."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from tokenbook.model.model_names import undated_name
from tokenbook.model.money import divide_half_even
from tokenbook.model.periods import DAY_MS, SLOT_MS
from tokenbook.model.usage import STANDARD_TIER
from tokenbook.pricing.book import PriceBook, PricingInput
from tokenbook.pricing.lookup import bundled_prices
from tokenbook.pricing.tariff import PricingTerms, Tariff, find_rate
from tokenbook.providers.profile import CacheRule, SavingsRules
from tokenbook.providers.registry import PROVIDERS, model_maker, provider_named
from tokenbook.reports.savings.calls import AnalyzedCall

_FAMILIES = [family for provider in PROVIDERS.values() for family in provider.savings.families]


@lru_cache(maxsize=1024)
def cache_rule(provider: str, model: str | None) -> CacheRule | None:
    """Return how the model's prompt cache works at this provider, if that is known."""
    rule_for = provider_named(provider).savings.cache_rule
    return rule_for((model or "").lower()) if rule_for else None


def advice_for(provider: str, model: str) -> SavingsRules:
    """Return the rules whose advice fits a model: its maker's if that is known, or its host's."""
    return (model_maker(model) or provider_named(provider)).savings


def smaller_models(prices: PriceBook, provider: str, model: str) -> list[str]:
    """The next size down: of the same version, then the nearest newer, then the nearest older."""
    tables = provider_named(provider).prices.tables[:1]
    names = {listing.model for table in tables for listing in prices.catalog.listings(table)}
    names |= {
        e.model for e in (*bundled_prices(), *prices.settings.prices) if e.provider == provider
    }
    for family in _FAMILIES:
        pattern, sizes = re.compile(family.pattern), family.sizes
        own = pattern.fullmatch(undated_name(model.lower()))
        if own and own["size"] in sizes[:-1]:
            size, version = sizes[sizes.index(own["size"]) + 1], own["version"]
            matches = filter(None, map(pattern.fullmatch, names))
            found = sorted((m["version"], m[0]) for m in matches if m["size"] == size)
            newer = [name for other, name in found if other >= version]
            return newer + [name for other, name in reversed(found) if other < version]
    return []


class ModelRates:
    """One model's rates, on one call's terms and day."""

    def __init__(self, sheets: "RateLookup", bill: PricingInput) -> None:
        self.sheets, self._bill = sheets, bill
        self.model, self.provider = bill.model or "", bill.terms.provider
        self.tier = bill.terms.tier or STANDARD_TIER
        self.cache_rule = cache_rule(self.provider, self.model)
        tariffs = sheets.prices.tariffs(self.model, bill)
        self.has_price = bool(tariffs) and not tariffs[0].has_hidden_fee
        self.thresholds = sorted({above for t in tariffs for above, _ in t.bands if above})
        self._bands = [_sure_rates(tariffs, above + 1) for above in (0, *self.thresholds)]
        offers = sheets.offers(self.provider, bill.terms.account, bill.terms.api, self.model)
        self.varies_by_hour = any(offer.card.hours for offer in offers)
        self.card = next((o.card for o in offers if o.card.covers(bill.time_ms)), None)
        # What each lever has worked out from this sheet alone.
        self.memo: dict[str, Any] = {}

    def price(self, counts: Mapping[str, int], context_tokens: int) -> int | None:
        """None if any kind has no rate, or only a guessed one."""
        rates = self._bands[bisect_left(self.thresholds, context_tokens)]
        total = 0
        for kind, quantity in counts.items():
            if rate := rates.get(kind):
                nanos = quantity * rate[0]
                total += nanos if rate[1] == 1 else divide_half_even(nanos, rate[1])
            elif quantity:
                return None
        return total

    def lists_tier(self, tier: str) -> bool:
        """The book prices any tier that a call was served on, but only these are on offer."""
        card = self.card
        return card is not None and (tier in card.tier_bands or tier in card.tier_multipliers)

    def on_tier(self, tier: str) -> "ModelRates":
        return ModelRates(
            self.sheets, replace(self._bill, terms=replace(self._bill.terms, tier=tier))
        )

    def for_model(self, model: str) -> "ModelRates":
        return ModelRates(self.sheets, replace(self._bill, model=model))


def _sure_rates(tariffs: list[Tariff], context_tokens: int) -> dict[str, tuple[int, int]]:
    kinds = {kind for tariff in tariffs for _, rates in tariff.bands for kind in rates}
    rates = {kind: find_rate(tariffs, kind, context_tokens) for kind in kinds}
    return {k: (r.numerator, r.denominator) for k, r in rates.items() if r and not r.assumption}


class RateLookup:
    def __init__(self, prices: PriceBook) -> None:
        self.prices = prices
        self.offers = lru_cache(maxsize=1024)(prices.lookup.offers)
        self.smaller_models = lru_cache(maxsize=1024)(partial(smaller_models, prices))
        self._keys_matter = any(discount.key for discount in prices.settings.discounts)
        regions = {(a.provider.name, a.name): a.settings.region for a in prices.settings.accounts()}

        @lru_cache(maxsize=1024)
        def sheet(time_ms: int, model: str | None, key: str | None, *given: Any) -> ModelRates:
            terms = PricingTerms(*given)
            region = terms.region or regions.get((terms.provider, terms.account))
            bill = PricingInput((), "final", model, time_ms, replace(terms, region=region), key)
            return ModelRates(self, bill)

        self._sheet = sheet

    def of(self, call: AnalyzedCall, model: str | None) -> ModelRates:
        time_ms = call.price_time_ms or call.time_ms
        chosen_by = (
            model,
            call.key if self._keys_matter else None,
            call.provider,
            call.tier,
            call.region,
            call.completion_window,
            call.mode,
            call.account,
            call.api,
        )
        sheet = self._sheet(time_ms - time_ms % DAY_MS, *chosen_by)
        if sheet.varies_by_hour:
            return self._sheet(time_ms - time_ms % SLOT_MS, *chosen_by)
        return sheet
