"""Which listed models are the next size down from a model."""

import re

from tokenbook.model.model_names import undated_name
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.lookup import own_entries
from tokenbook.providers.registry import provider_named

# Each family's names, and its sizes from the largest down. A model made for one job, such as
# audio or search, matches none.
_FAMILIES = [
    (re.compile(pattern), sizes)
    for pattern, sizes in (
        (r"claude-(?P<size>[a-z]+)-(?P<version>\d(-\d)?)", ("fable", "opus", "sonnet", "haiku")),
        (r"gpt-(?P<version>[\d.]+)-(?P<size>[a-z]+)", ("astra", "sol", "terra", "luna")),
        (r"gpt-(?P<version>[\d.]+o?)(?P<size>-[a-z]+|)", ("-pro", "", "-mini", "-nano")),
        (r"o(?P<version>\d)(?P<size>-[a-z]+|)", ("-pro", "", "-mini")),
        (
            r"gemini-(?P<version>[\d.]+)-(?P<size>[a-z-]+?)(-preview)?",
            ("pro", "flash", "flash-lite"),
        ),
        (r"solar-(?P<size>[a-z]+)-?(?P<version>\d)", ("pro", "mini")),
    )
]


def smaller_models(prices: PriceBook, provider: str, model: str) -> list[str]:
    """The next size down: of the same version, then the nearest newer, then the nearest older."""
    tables = provider_named(provider).price_tables[:1]
    names = {listing.model for table in tables for listing in prices.catalog.listings(table)}
    names |= {e.model for e in (*own_entries(), *prices.settings.prices) if e.provider == provider}
    for pattern, sizes in _FAMILIES:
        own = pattern.fullmatch(undated_name(model.lower()))
        if own and own["size"] in sizes[:-1]:
            size, version = sizes[sizes.index(own["size"]) + 1], own["version"]
            matches = filter(None, map(pattern.fullmatch, names))
            found = sorted((m["version"], m[0]) for m in matches if m["size"] == size)
            newer = [name for other, name in found if other >= version]
            return newer + [name for other, name in reversed(found) if other < version]
    return []
