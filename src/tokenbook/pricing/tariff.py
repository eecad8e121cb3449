"""Stacks a card's rates into the ones that a call pays: context, kind, tier, then region.

The provider profiles supply the published rules that genai-prices does not model.
"""

import re
from decimal import Context, Decimal, localcontext
from fractions import Fraction

import msgspec
from msgspec.structs import replace

from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.usage import STANDARD_TIER, is_token_kind, unit_of
from tokenbook.pricing.cards import Band
from tokenbook.pricing.draft import DraftRates
from tokenbook.pricing.kinds import derive_kinds
from tokenbook.pricing.lookup import PriceMatch
from tokenbook.providers.profile import TierRule
from tokenbook.providers.registry import provider_named

_REGIONAL_FEE = Decimal("1.1")
_UNLISTED_TIER = TierRule(Decimal(1))
_COMPLETION_WINDOWS = {"2h": Decimal("0.7"), "8h": Decimal("0.6")}


class Rate(msgspec.Struct, frozen=True, gc=False):
    usd: Decimal
    # Nano-dollars for one unit, as a fraction.
    numerator: int
    denominator: int
    source: str
    assumption: str | None
    is_fallback: bool = False


class PricingTerms(msgspec.Struct, frozen=True, gc=False):
    """Everything but the model and the day that chooses a call's rates."""

    provider: str
    tier: str | None = None
    region: str | None = None
    completion_window: str | None = None
    mode: str | None = None
    account: str = DEFAULT_ACCOUNT
    api: str | None = None


class Tariff(msgspec.Struct, frozen=True):
    # Each band's threshold and rates, highest threshold first.
    bands: list[tuple[int, dict[str, Rate]]]
    sets_input: bool
    has_hidden_fee: bool

    def rate(self, kind: str, context_tokens: int) -> Rate | None:
        for above, rates in self.bands:
            if context_tokens > above or not above:
                return rates.get(kind)
        return None


def build_tariff(offer: PriceMatch, terms: PricingTerms, discount: Decimal | None = None) -> Tariff:
    card = offer.card
    source = f"{card.source}, less {discount}%" if discount else card.source
    listed = card.tier_bands.get(terms.tier or "") or card.bands
    bands = []
    with localcontext(Context(prec=50)):  # Not the calling program's, whose precision may be low.
        share = 1 - (discount or Decimal(0)) / 100
        for band in reversed(listed):
            draft = _complete_band(band, listed[0])
            _apply_tier(draft, offer, terms)
            _apply_window(draft, terms)
            _apply_region(draft, offer, terms)
            derive_kinds(draft, offer, terms.mode, terms.api)
            rates = {
                kind: _rate(kind, usd * share, source, draft, offer)
                for kind, usd in draft.rates.items()
            }
            bands.append((band.above, rates))
    pattern = provider_named(offer.provider).prices.hidden_fee_models
    has_unlisted_fee = bool(pattern and re.search(pattern, offer.asked)) and not card.configured
    return Tariff(bands, "input" in listed[0].rates, card.has_hidden_fee or has_unlisted_fee)


def find_rate(tariffs: list[Tariff], kind: str, context_tokens: int) -> Rate | None:
    """Given the user's tariff and the listed one, what the first leaves out is the second's."""
    if len(tariffs) < 2:
        return tariffs[0].rate(kind, context_tokens) if tariffs else None
    own, listed = tariffs
    rate, listed_rate = own.rate(kind, context_tokens), listed.rate(kind, context_tokens)
    if not is_token_kind(kind):
        return rate or listed_rate
    if listed_rate and (rate is None or (rate.is_fallback and not listed_rate.is_fallback)):
        # Whoever has their own rates for some tokens has them for the rest too.
        guess = f"your price has no {kind}; the list's is used"
        return replace(listed_rate, assumption=guess) if own.sets_input else listed_rate
    if rate and len(own.bands) == 1 and 0 < listed.bands[0][0] < context_tokens:
        return replace(rate, assumption="the list has a long-context rate, and your price has none")
    return rate


def _rate(kind: str, usd: Decimal, source: str, draft: DraftRates, offer: PriceMatch) -> Rate:
    numerator, denominator = (Fraction(usd) * NANOS_PER_USD / unit_of(kind)[0]).as_integer_ratio()
    assumption = draft.assumptions.get(kind) or offer.assumption
    plain = Decimal(f"{usd.normalize():f}")
    return Rate(plain, numerator, denominator, source, assumption, kind in draft.fallbacks)


def _complete_band(band: Band, base: Band) -> DraftRates:
    """A long-context band need not repeat every rate."""
    draft = DraftRates(band.rates)
    for kind in filter(is_token_kind, band.inherited):
        draft.put(
            kind, band.rates[kind], f"the tier lists no {kind} rate, so the standard one is used"
        )
    for kind in base.rates.keys() - band.rates.keys():
        rate = base.rates[kind]
        if not is_token_kind(kind):
            draft.put(kind, rate)
            continue
        like = "output" if kind.startswith("output") else "input"
        if base.rates.get(like) and like in band.rates:
            rate = (rate * band.rates[like] / base.rates[like]).quantize(Decimal("1e-18"))
        draft.put(kind, rate, f"no long-context rate is given for {kind}")
    return draft


def _apply_tier(draft: DraftRates, offer: PriceMatch, terms: PricingTerms) -> None:
    card, tier = offer.card, terms.tier
    if tier is None or tier == STANDARD_TIER or tier in card.tier_bands:
        return
    if tier in card.tier_multipliers:
        draft.scale_tokens(card.tier_multipliers[tier])
        return
    rule = provider_named(offer.provider).prices.tiers.get(tier, _UNLISTED_TIER)
    multiplier = rule.multiplier
    assumption = f"the {tier} tier has no listed rate, and is priced at {multiplier} times standard"
    draft.scale_tokens(multiplier, assumption, () if card.configured else rule.certain_for)


def _apply_window(draft: DraftRates, terms: PricingTerms) -> None:
    window = terms.completion_window
    if window in _COMPLETION_WINDOWS:
        draft.scale_tokens(_COMPLETION_WINDOWS[window])
    elif window:
        draft.scale_tokens(Decimal(1), f"the {window} completion window has no listed rate")


def _apply_region(draft: DraftRates, offer: PriceMatch, terms: PricingTerms) -> None:
    rules, region = provider_named(terms.provider).prices, terms.region
    if region == "global":
        return
    pattern = rules.regional_fee_models
    costs_more = region and pattern and re.match(pattern, offer.model)
    if costs_more and region in rules.certain_fee_regions:
        draft.scale_tokens(_REGIONAL_FEE)
    elif offer.card.configured:
        return  # The user's price is for where they call it.
    elif rules.no_region_assumption and not region:
        draft.scale_tokens(Decimal(1), rules.no_region_assumption)
    elif costs_more:
        draft.scale_tokens(_REGIONAL_FEE, f"region {region} is taken to cost 10% more")
