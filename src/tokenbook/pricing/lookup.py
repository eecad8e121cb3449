"""Finds a model's cards: the user's first, then our own data, then genai-prices."""

import re
from collections.abc import Iterable
from datetime import date
from functools import cache
from pathlib import Path

import msgspec

from tokenbook.core.periods import day_start_ms
from tokenbook.core.price_entry import PriceEntry
from tokenbook.core.settings_file import SETTINGS_FILE, parse_settings
from tokenbook.pricing.cards import Card, Listing, card_of, stems
from tokenbook.pricing.catalog import listings

_CATALOG_PROVIDERS = {
    "openai": ("openai",),
    "anthropic": ("anthropic",),
    "gemini": ("google",),
    "vertex": ("google", "anthropic"),
}
# genai-prices has one table for both of Google's hosts. From this day the Gemini API serves these
# models with newer ones, at those models' prices; Vertex does not.
_REROUTED = ("gemini-2.5-pro", "gemini-2.5-flash")
_REROUTED_MS = day_start_ms(date(2026, 12, 1))


class Offer(msgspec.Struct, frozen=True):
    """A card that may price a model, and what taking it assumes."""

    card: Card
    # The name that the card is listed under.
    model: str
    assumption: str | None = None


def offers(provider: str, model: str, configured: Iterable[PriceEntry]) -> list[Offer]:
    """The first of these that covers a call's time prices it."""
    name = model.lower().removeprefix("models/")
    found = _written(provider, name, configured, configured=True)
    if provider == "upstage":
        found += _written(provider, _upstage_name(name), _own_entries(), configured=False)
    return found + _listed(provider, name)


def _written(
    provider: str, name: str, entries: Iterable[PriceEntry], configured: bool
) -> list[Offer]:
    latest_first = sorted(entries, key=lambda entry: entry.since or date.min, reverse=True)
    return [
        Offer(card_of(entry, SETTINGS_FILE, configured), stem)
        for stem in stems(name)
        for wanted in (provider, "*")
        for entry in latest_first
        if entry.provider == wanted and entry.model.lower() == stem
    ]


@cache
def _own_entries() -> tuple[PriceEntry, ...]:
    return parse_settings(Path(__file__).with_name("upstage.toml").read_text("utf-8")).prices


def _upstage_name(name: str) -> str:
    """Upstage spells both solar-pro4 and solar-pro-4, and sells embeddings in pairs."""
    name = re.sub(r"^solar-(pro|mini)-(\d)\b", r"solar-\1\2", name)
    return re.sub(r"-(query|passage)\b", "", name)


def _listed(provider: str, name: str) -> list[Offer]:
    candidates = [row for table in _CATALOG_PROVIDERS.get(provider, ()) for row in listings(table)]
    for stem in stems(name):
        for listing in candidates:
            if listing.match.accepts(stem):
                exact = stem == name and _is_spelled_out(listing, name)
                guess = None if exact else f"{name} is not listed, and is priced as {listing.model}"
                return [Offer(card, listing.model, guess) for card in _cards(provider, listing)]
    return []


def _is_spelled_out(listing: Listing, name: str) -> bool:
    # A fine-tune is named after its base model, then its owner: ft:gpt-4o-2024-08-06:acme::id
    name = ":".join(name.split(":")[:2]) if name.startswith("ft:") else name
    names = [*stems(name), *(stem.removesuffix("-preview") for stem in stems(name))]
    return any(stem == listing.model or listing.match.spells_out(stem) for stem in names)


def _cards(provider: str, listing: Listing) -> list[Card]:
    cards = list(reversed(listing.cards))
    if provider == "vertex" and listing.model in _REROUTED:
        return [card for card in cards if (card.since_ms or 0) < _REROUTED_MS]
    return cards


def preload() -> None:
    """Read the list prices now, so that no call has to wait for them."""
    for tables in _CATALOG_PROVIDERS.values():
        for table in tables:
            listings(table)
