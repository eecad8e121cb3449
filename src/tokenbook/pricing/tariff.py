"""Stacks a card's rates into the ones that a call pays: context, kind, tier, then region.

The tables hold what the providers publish and genai-prices does not model.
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

_HALF, _TENTH_MORE = Decimal("0.5"), Decimal("1.1")

# For a tier that a card does not list: its usual multiplier, and the kinds that this is sure for.
_ALL, _UNCACHED, _NOTHING = ("input", "cache", "output"), ("input", "output"), ()
_Tiers = dict[str, tuple[Decimal, tuple[str, ...]]]
_GOOGLE_TIERS: _Tiers = {
    "batch": (_HALF, _UNCACHED),
    "flex": (_HALF, _UNCACHED),
    "priority": (Decimal("1.8"), _UNCACHED),
}
_USUAL_TIERS: dict[str, _Tiers] = {
    "openai": {
        "batch": (_HALF, _UNCACHED),
        "flex": (_HALF, _UNCACHED),
        "priority": (Decimal(2), _NOTHING),
        "fast": (Decimal(2), _NOTHING),
        "ultrafast": (Decimal(3), _NOTHING),
    },
    "anthropic": {"batch": (_HALF, _ALL), "fast": (Decimal(2), _NOTHING)},
    "azure": {"batch": (_HALF, _UNCACHED)},
    "mistral": {"batch": (_HALF, _ALL)},
    "groq": {"batch": (_HALF, _NOTHING)},
    "gemini": _GOOGLE_TIERS,
    "vertex": _GOOGLE_TIERS,
}
_COMPLETION_WINDOWS = {"2h": Decimal("0.7"), "8h": Decimal("0.6")}

# Where a region costs more, and the models that are too old for that.
_REGION_FEES = {
    "openai": re.compile(r"(ft:)?(gpt-[34]|gpt-5(\.[1-3])?(-|$)|o\d|text-)"),
    "vertex": re.compile(r"gemini-[12]|claude-3|claude-4-(opus|sonnet)$"),
    "azure": re.compile("(?!)"),
    "anthropic": re.compile(r"claude-3|claude-[a-z]+-4(-[0-5])?(-\d{8})?$"),
}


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
    # OpenAI's search models bill a search with every call.
    searches = offer.provider == "openai" and "-search-" in offer.asked and not card.configured
    return Tariff(bands, "input" in listed[0].rates, card.has_hidden_fee or searches)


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
    multiplier, sure = _USUAL_TIERS.get(offer.provider, {}).get(tier, (Decimal(1), _NOTHING))
    assumption = f"the {tier} tier has no listed rate, and is priced at {multiplier} times standard"
    draft.scale_tokens(multiplier, assumption, _NOTHING if card.configured else sure)


def _apply_window(draft: DraftRates, terms: PricingTerms) -> None:
    window = terms.completion_window
    if window in _COMPLETION_WINDOWS:
        draft.scale_tokens(_COMPLETION_WINDOWS[window])
    elif window:
        draft.scale_tokens(Decimal(1), f"the {window} completion window has no listed rate")


def _apply_region(draft: DraftRates, offer: PriceMatch, terms: PricingTerms) -> None:
    provider, region = terms.provider, terms.region
    if region == "global":
        return
    costs_more = (
        region and provider in _REGION_FEES and not _REGION_FEES[provider].match(offer.model)
    )
    if costs_more and (provider, region) == ("anthropic", "us"):
        draft.scale_tokens(_TENTH_MORE)
    elif offer.card.configured:
        return  # The user's price is for where they call it.
    elif provider == "azure" and not region:
        draft.scale_tokens(Decimal(1), "the deployment is taken to be global; set its `region`")
    elif costs_more:
        draft.scale_tokens(_TENTH_MORE, f"region {region} is taken to cost 10% more")
