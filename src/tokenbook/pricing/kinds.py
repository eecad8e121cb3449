"""Rates for the kinds that a card does not list, where the provider's rule gives one."""

from decimal import Decimal

from tokenbook.pricing.draft import DraftRates
from tokenbook.pricing.lookup import PriceMatch
from tokenbook.providers.registry import provider_named

_ZERO = Decimal(0)

# A kind with no rate of its own is billed as this one.
BILLED_AS = {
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


def derive_kinds(draft: DraftRates, offer: PriceMatch, mode: str | None, api: str | None) -> None:
    rules = provider_named(offer.provider).prices
    if rules.add_rates and not offer.card.configured:
        rules.add_rates(draft, offer.model, api)
    draft.fallbacks = BILLED_AS.keys() - draft.rates.keys()
    for kind, parent in BILLED_AS.items():
        if not (rules.audio_needs_own_rate and kind.endswith("audio")):
            is_sure = offer.card.configured or rules.lists_every_medium
            draft.derive(kind, parent, 1, None if is_sure else f"{kind} is priced as {parent}")
    if "grounded_prompt" in draft.rates:
        draft.derive("web_search", "grounded_prompt", 0)
    draft.derive("grounded_prompt", "web_search", 0)
    draft.put("input_refused", _ZERO)
    guess = (
        None if mode in ("standard", "enhanced") else "pages of unstated mode are taken as standard"
    )
    draft.derive("page_any_mode", "page_enhanced" if mode == "enhanced" else "page", 1, guess)
