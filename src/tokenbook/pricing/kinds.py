"""Rates for the kinds that a card does not list, where the provider's rule gives one."""

import re
from decimal import Decimal

from tokenbook.pricing.draft import DraftRates
from tokenbook.pricing.lookup import PriceMatch
from tokenbook.providers.registry import GOOGLE_HOSTS, OPENAI_HOSTS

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
_OPENAI_BEFORE_WRITE_FEES = re.compile(r"(ft:)?(gpt-[34]|gpt-5(\.[1-5])?(-|$)|o\d|chatgpt|codex)")


def derive_kinds(draft: DraftRates, offer: PriceMatch, mode: str | None, api: str | None) -> None:
    provider = offer.provider
    if not offer.card.configured:
        if provider in OPENAI_HOSTS:
            _derive_openai_kinds(draft, offer.model, api)
        elif provider in GOOGLE_HOSTS and offer.model.startswith("gemini-"):
            _derive_google_kinds(draft, offer.model)
    draft.fallbacks = BILLED_AS.keys() - draft.rates.keys()
    for kind, parent in BILLED_AS.items():
        # OpenAI's audio always costs many times its text; elsewhere a model has one rate for both.
        if not (provider in OPENAI_HOSTS and kind.endswith("audio")):
            # Only the makers' lists are known to leave out a medium because it has no own rate.
            is_sure = offer.card.configured or provider in OPENAI_HOSTS + GOOGLE_HOSTS
            draft.derive(kind, parent, 1, None if is_sure else f"{kind} is priced as {parent}")
    if "grounded_prompt" in draft.rates:
        draft.derive("web_search", "grounded_prompt", 0)
    draft.derive("grounded_prompt", "web_search", 0)
    draft.put("input_refused", _ZERO)
    guess = (
        None if mode in ("standard", "enhanced") else "pages of unstated mode are taken as standard"
    )
    draft.derive("page_any_mode", "page_enhanced" if mode == "enhanced" else "page", 1, guess)


def _derive_openai_kinds(draft: DraftRates, model: str, api: str | None) -> None:
    if _OPENAI_BEFORE_WRITE_FEES.match(model):
        draft.derive("cache_write", "input")
        draft.derive("cache_write_12h", "input")
    elif "cache_write" in draft.rates:
        draft.derive("cache_write_12h", "input", 2)
    if model.startswith("gpt-4"):
        draft.put("web_search_preview", Decimal("0.025"))
    if model.startswith("gpt-live") and "audio" in draft.rates:
        draft.put("paused_audio", Decimal("1.2"))
    if api == "decisions":
        draft.derive("output", "input", 0)


def _derive_google_kinds(draft: DraftRates, model: str) -> None:
    if not model.startswith(("gemini-1", "gemini-2")):
        draft.put("input_search", _ZERO, "tool input is taken to be search results, which are free")
    elif "web_search" in draft.rates:
        draft.put("grounded_prompt", draft.rates.pop("web_search"))
    storage = Decimal("4.5") if "-pro" in model else Decimal(1)
    draft.put("storage", storage, "storage has no listed rate, and takes the usual one")
