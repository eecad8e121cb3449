"""Computes the rates that a call pays from a rate card.

The steps are: long-context band, tier, completion window, region, derived kinds and discount. The
provider profiles supply the published rules that genai-prices does not model.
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
from tokenbook.pricing.lookup import PriceMatch
from tokenbook.providers.profile import TierRule
from tokenbook.providers.registry import provider_named

_REGIONAL_FEE = Decimal("1.1")
_UNLISTED_TIER = TierRule(Decimal(1))
_COMPLETION_WINDOWS = {"2h": Decimal("0.7"), "8h": Decimal("0.6")}
_KINDS_WITH_MEDIA, _MEDIA = ("input", "cache_read", "output"), ("audio", "image", "video")
# A kind with no rate of its own is billed as this one.
BILLED_AS = {"input_tool": "input", "input_search": "input"}
BILLED_AS |= {f"{kind}_{medium}": kind for kind in _KINDS_WITH_MEDIA for medium in _MEDIA}
BILLED_AS |= {"web_search_preview": "web_search"}


class DraftRates:
    """One band's rates while they are being adjusted, with any assumption behind each."""

    def __init__(self, rates: dict[str, Decimal]) -> None:
        self.rates = dict(rates)
        self.assumptions: dict[str, str] = {}
        # The kinds that have no rate of their own, and use that of a more general kind.
        self.fallbacks: set[str] = set()

    def put(self, kind: str, rate: Decimal, assumption: str | None = None) -> None:
        self.rates[kind] = rate
        if assumption:
            self.assumptions.setdefault(kind, assumption)

    def derive(
        self, kind: str, parent: str, multiplier: int = 1, assumption: str | None = None
    ) -> None:
        if kind not in self.rates and parent in self.rates:
            assumption = assumption or self.assumptions.get(parent)
            self.put(kind, self.rates[parent] * multiplier, assumption)

    def scale_tokens(
        self, multiplier: Decimal, assumption: str | None = None, certain_for: tuple[str, ...] = ()
    ) -> None:
        for kind, rate in self.rates.items():
            if is_token_kind(kind):
                is_certain = kind.startswith(certain_for)
                self.put(kind, rate * multiplier, None if is_certain else assumption)


class Rate(msgspec.Struct, frozen=True, gc=False):
    """The price of one kind of usage, and where that price comes from."""

    usd: Decimal
    # Nano-dollars for one unit, as a fraction.
    numerator: int
    denominator: int
    source: str
    assumption: str | None
    is_fallback: bool = False


class PricingTerms(msgspec.Struct, frozen=True, gc=False):
    """Everything that determines a call's rates, apart from its model and time."""

    provider: str
    tier: str | None = None
    region: str | None = None
    completion_window: str | None = None
    mode: str | None = None
    account: str = DEFAULT_ACCOUNT
    api: str | None = None


class Tariff(msgspec.Struct, frozen=True):
    """The final rates of one card under one set of terms."""

    # Each band's threshold and rates, highest threshold first.
    bands: list[tuple[int, dict[str, Rate]]]
    has_input_rate: bool
    has_hidden_fee: bool

    def rate(self, kind: str, context_tokens: int) -> Rate | None:
        for above, rates in self.bands:
            if context_tokens > above or not above:
                return rates.get(kind)
        return None


def build_tariff(match: PriceMatch, terms: PricingTerms, discount: Decimal | None = None) -> Tariff:
    card = match.card
    source = f"{card.source}, less {discount}%" if discount else card.source
    listed = card.tier_bands.get(terms.tier or "") or card.bands
    bands = []
    with localcontext(Context(prec=50)):  # The caller's decimal precision may be too low.
        share = 1 - (discount or Decimal(0)) / 100
        for band in reversed(listed):
            draft = _complete_band(band, listed[0])
            _apply_tier(draft, match, terms)
            _apply_window(draft, terms)
            _apply_region(draft, match, terms)
            _derive_kinds(draft, match, terms)
            rates = {
                kind: _exact_rate(kind, usd * share, source, draft, match)
                for kind, usd in draft.rates.items()
            }
            bands.append((band.above, rates))
    pattern = provider_named(match.provider).prices.hidden_fee_models
    has_fee = bool(pattern and not card.configured and re.search(pattern, match.requested_model))
    return Tariff(bands, "input" in listed[0].rates, card.has_hidden_fee or has_fee)


def find_rate(tariffs: list[Tariff], kind: str, context_tokens: int) -> Rate | None:
    """Return the rate in the user's tariff, or else the one in the listed tariff."""
    if len(tariffs) < 2:
        return tariffs[0].rate(kind, context_tokens) if tariffs else None
    configured, listed = tariffs
    rate, listed_rate = configured.rate(kind, context_tokens), listed.rate(kind, context_tokens)
    if not is_token_kind(kind):
        return rate or listed_rate
    if listed_rate and (rate is None or (rate.is_fallback and not listed_rate.is_fallback)):
        if not configured.has_input_rate:
            return listed_rate
        # A user with negotiated rates for some tokens probably has them for the others too.
        return replace(listed_rate, assumption=f"your price has no {kind}; the list price is used")
    if rate and len(configured.bands) == 1 and 0 < listed.bands[0][0] < context_tokens:
        return replace(rate, assumption="the list has a long-context rate, and your price has none")
    return rate


def _exact_rate(kind: str, usd: Decimal, source: str, draft: DraftRates, match: PriceMatch) -> Rate:
    numerator, denominator = (Fraction(usd) * NANOS_PER_USD / unit_of(kind)[0]).as_integer_ratio()
    assumption = draft.assumptions.get(kind) or match.assumption
    plain = Decimal(f"{usd.normalize():f}")
    return Rate(plain, numerator, denominator, source, assumption, kind in draft.fallbacks)


def _complete_band(band: Band, base: Band) -> DraftRates:
    """Fill in the rates that a long-context band omits, from the base band."""
    draft = DraftRates(band.rates)
    for kind in filter(is_token_kind, band.inherited):
        draft.assumptions[kind] = f"the tier lists no {kind} rate, so the standard one is used"
    for kind in base.rates.keys() - band.rates.keys():
        rate = base.rates[kind]
        if not is_token_kind(kind):
            draft.put(kind, rate)
            continue
        reference = "output" if kind.startswith("output") else "input"
        if base.rates.get(reference) and reference in band.rates:
            rate = (rate * band.rates[reference] / base.rates[reference]).quantize(Decimal("1e-18"))
        draft.put(kind, rate, f"no long-context rate is given for {kind}")
    return draft


def _apply_tier(draft: DraftRates, match: PriceMatch, terms: PricingTerms) -> None:
    card, tier = match.card, terms.tier
    if tier is None or tier == STANDARD_TIER or tier in card.tier_bands:
        return
    if tier in card.tier_multipliers:
        draft.scale_tokens(card.tier_multipliers[tier])
        return
    rule = provider_named(match.provider).prices.tiers.get(tier, _UNLISTED_TIER)
    multiplier = rule.multiplier
    assumption = f"the {tier} tier has no listed rate, and is priced at {multiplier} times standard"
    draft.scale_tokens(multiplier, assumption, () if card.configured else rule.certain_for)


def _apply_window(draft: DraftRates, terms: PricingTerms) -> None:
    window = terms.completion_window
    if window in _COMPLETION_WINDOWS:
        draft.scale_tokens(_COMPLETION_WINDOWS[window])
    elif window:
        draft.scale_tokens(Decimal(1), f"the {window} completion window has no listed rate")


def _apply_region(draft: DraftRates, match: PriceMatch, terms: PricingTerms) -> None:
    rules, region = provider_named(terms.provider).prices, terms.region
    if region == "global":
        return
    pattern = rules.regional_fee_models
    costs_more = region and pattern and re.match(pattern, match.model)
    if costs_more and region in rules.certain_fee_regions:
        draft.scale_tokens(_REGIONAL_FEE)
    elif match.card.configured:
        return  # The user's price already reflects their region.
    elif rules.no_region_assumption and not region:
        draft.scale_tokens(Decimal(1), rules.no_region_assumption)
    elif costs_more:
        draft.scale_tokens(_REGIONAL_FEE, f"region {region} is assumed to cost 10% more")


def _derive_kinds(draft: DraftRates, match: PriceMatch, terms: PricingTerms) -> None:
    """Add rates for the kinds that the card does not list, where a rule gives one."""
    rules, mode = provider_named(match.provider).prices, terms.mode
    if rules.add_rates and not match.card.configured:
        rules.add_rates(draft, match.model, terms.api)
    draft.fallbacks = BILLED_AS.keys() - draft.rates.keys()
    for kind, parent in BILLED_AS.items():
        if not (rules.audio_needs_own_rate and kind.endswith("audio")):
            is_certain = match.card.configured or rules.lists_every_medium
            draft.derive(kind, parent, 1, None if is_certain else f"{kind} is priced as {parent}")
    if "grounded_prompt" in draft.rates:
        draft.derive("web_search", "grounded_prompt", 0)
    draft.derive("grounded_prompt", "web_search", 0)
    draft.put("input_refused", Decimal(0))
    is_stated = mode in ("standard", "enhanced")
    assumption = None if is_stated else "the pages have no stated mode, so standard is assumed"
    draft.derive("page_any_mode", "page_enhanced" if mode == "enhanced" else "page", 1, assumption)
