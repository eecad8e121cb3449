"""Stacks a card's rates into the ones that a call pays: context, kind, tier, then region.

The tables hold what the providers publish and genai-prices does not model. `docs/pricing.md`
gives their sources. A rate that rests on a guess carries that guess, in words.
"""

import re
from decimal import Context, Decimal, localcontext

import msgspec

from tokenbook.core.money import NANOS_PER_USD
from tokenbook.core.usage import STANDARD_TIER, TOKENS_PER_RATE, is_token_kind
from tokenbook.pricing.cards import Band
from tokenbook.pricing.lookup import Offer

_GOOGLE = ("gemini", "vertex")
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
    "gemini": _GOOGLE_TIERS,
    "vertex": _GOOGLE_TIERS,
}
_COMPLETION_WINDOWS = {"2h": Decimal("0.7"), "8h": Decimal("0.6")}

# A kind with no rate of its own is billed as this one.
_BILLED_AS = {
    "input_tool": "input",
    "input_search": "input",
    "input_audio": "input",
    "input_image": "input",
    "input_video": "input",
    "cache_read_audio": "cache_read",
    "cache_read_image": "cache_read",
    "cache_read_video": "cache_read",
    "output_audio": "output",
    "output_image": "output",
    "output_video": "output",
    "web_search_preview": "web_search",
}
_OPENAI_BEFORE_WRITE_FEES = re.compile(r"(ft:)?(gpt-[34]|gpt-5(\.[1-5])?(-|$)|o\d|chatgpt|codex)")
_OPENAI_BEFORE_REGION_FEES = re.compile(r"(ft:)?(gpt-[34]|gpt-5(\.[1-3])?(-|$)|o\d|text-)")
_VERTEX_BEFORE_REGION_FEES = re.compile(r"gemini-[12]|claude-3|claude-4-(opus|sonnet)$")


class Rate(msgspec.Struct, frozen=True, gc=False):
    usd: Decimal
    # Nano-dollars for one unit, as a fraction.
    numerator: int
    denominator: int
    assumption: str | None


class Terms(msgspec.Struct, frozen=True, gc=False):
    """Everything but the model and the day that chooses a call's rates."""

    provider: str
    tier: str | None = None
    region: str | None = None
    completion_window: str | None = None


# Each band's threshold and rates, highest threshold first.
Tariff = list[tuple[int, dict[str, Rate]]]


class _Draft:
    """One band's rates while they are being stacked."""

    def __init__(self, rates: dict[str, Decimal]) -> None:
        self.rates = dict(rates)
        self.assumptions: dict[str, str] = {}

    def put(self, kind: str, rate: Decimal, assumption: str | None = None) -> None:
        self.rates[kind] = rate
        if assumption:
            self.assumptions.setdefault(kind, assumption)

    def derive(self, kind: str, parent: str, multiplier: int = 1) -> None:
        if kind not in self.rates and parent in self.rates:
            self.put(kind, self.rates[parent] * multiplier, self.assumptions.get(parent))

    def scale_tokens(
        self, multiplier: Decimal, assumption: str | None = None, sure: tuple[str, ...] = ()
    ) -> None:
        for kind, rate in self.rates.items():
            if is_token_kind(kind):
                self.put(kind, rate * multiplier, None if kind.startswith(sure) else assumption)


def build_tariff(offer: Offer, terms: Terms) -> Tariff:
    bands = offer.card.tier_bands.get(terms.tier or "") or offer.card.bands
    tariff = []
    with localcontext(Context(prec=50)):  # Not the calling program's, whose precision may be low.
        for band in reversed(bands):
            draft = _complete_band(band, bands[0])
            _apply_tier(draft, offer, terms)
            _apply_window(draft, terms)
            _apply_region(draft, offer.model, terms)
            _derive_kinds(draft, offer, terms.provider)
            rates = {
                kind: _rate(kind, usd, draft.assumptions.get(kind) or offer.assumption)
                for kind, usd in draft.rates.items()
            }
            tariff.append((band.above, rates))
    return tariff


def _rate(kind: str, usd: Decimal, assumption: str | None) -> Rate:
    nanos = usd * NANOS_PER_USD / (TOKENS_PER_RATE if is_token_kind(kind) else 1)
    return Rate(Decimal(f"{usd.normalize():f}"), *nanos.as_integer_ratio(), assumption)


def _complete_band(band: Band, base: Band) -> _Draft:
    """A long-context band need not repeat every rate."""
    draft = _Draft(band.rates)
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


def _apply_tier(draft: _Draft, offer: Offer, terms: Terms) -> None:
    card, tier = offer.card, terms.tier
    if tier is None or tier == STANDARD_TIER or tier in card.tier_bands:
        return
    if tier in card.tier_multipliers:
        draft.scale_tokens(card.tier_multipliers[tier])
        return
    multiplier, sure = _USUAL_TIERS.get(terms.provider, {}).get(tier, (Decimal(1), _NOTHING))
    assumption = f"the {tier} tier has no listed rate, and is priced at {multiplier} times standard"
    draft.scale_tokens(multiplier, assumption, _NOTHING if card.configured else sure)


def _apply_window(draft: _Draft, terms: Terms) -> None:
    window = terms.completion_window
    if window in _COMPLETION_WINDOWS:
        draft.scale_tokens(_COMPLETION_WINDOWS[window])
    elif window:
        draft.scale_tokens(Decimal(1), f"the {window} completion window has no listed rate")


def _apply_region(draft: _Draft, model: str, terms: Terms) -> None:
    if not terms.region:
        return
    exempt = {"openai": _OPENAI_BEFORE_REGION_FEES, "vertex": _VERTEX_BEFORE_REGION_FEES}
    if terms.provider == "anthropic":
        draft.scale_tokens(_TENTH_MORE)
    elif terms.provider in exempt and not exempt[terms.provider].match(model):
        draft.scale_tokens(_TENTH_MORE, f"region {terms.region} is taken to cost 10% more")


def _derive_kinds(draft: _Draft, offer: Offer, provider: str) -> None:
    if not offer.card.configured:
        if provider == "openai":
            _derive_openai_kinds(draft, offer.model)
        elif provider in _GOOGLE:
            _derive_google_kinds(draft, offer.model)
    for kind, parent in _BILLED_AS.items():
        # OpenAI's audio always costs many times its text; elsewhere a model has one rate for both.
        if not (provider == "openai" and kind.endswith("audio")):
            draft.derive(kind, parent)
    if "grounded_prompt" in draft.rates:
        draft.derive("web_search", "grounded_prompt", 0)
    draft.derive("grounded_prompt", "web_search", 0)
    draft.put("input_refused", Decimal(0))


def _derive_openai_kinds(draft: _Draft, model: str) -> None:
    if _OPENAI_BEFORE_WRITE_FEES.match(model):
        draft.derive("cache_write", "input")
        draft.derive("cache_write_12h", "input")
    elif "cache_write" in draft.rates:
        draft.derive("cache_write_12h", "input", 2)
    if model.startswith("gpt-4"):
        draft.put("web_search_preview", Decimal("0.025"))


def _derive_google_kinds(draft: _Draft, model: str) -> None:
    if model.startswith(("gemini-1", "gemini-2")):
        if "web_search" in draft.rates:
            draft.put("grounded_prompt", draft.rates.pop("web_search"))
    elif model.startswith("gemini-"):
        draft.put(
            "input_search", Decimal(0), "tool input is taken to be search results, which are free"
        )
