"""Downloads newer list prices, for `tokenbook prices update`. Nothing else fetches them."""

import warnings
from datetime import UTC, date, datetime
from pathlib import Path

import msgspec
from genai_prices import UpdatePrices

from tokenbook.config.prices import MAX_RATE
from tokenbook.model.errors import SettingsError, TokenbookError
from tokenbook.pricing.cards import Listing
from tokenbook.pricing.catalog import UPDATE_FILE, Catalog, CatalogFile
from tokenbook.pricing.compile import compile_providers
from tokenbook.providers.registry import FEATURED_TABLES

DEFAULT_URL = UpdatePrices.url


class PriceUpdate(msgspec.Struct, frozen=True):
    """The date of a successful update, and how many models it lists."""

    as_of: date
    models: int


def update_prices(home: Path, url: str = DEFAULT_URL) -> PriceUpdate:
    today = datetime.now(UTC).date()
    try:
        # Its warnings are about parts of the feed that we do not use.
        with warnings.catch_warnings(action="ignore"):
            snapshot = UpdatePrices(url=url).fetch()
        tables = compile_providers(snapshot.providers if snapshot else [], f"genai-prices {today}")
        _validate(tables)
        file = (home / UPDATE_FILE).resolve()  # Several home folders may link to one file.
        CatalogFile.of(today, _with_dropped_models(tables, home)).save(file)
    except Exception as error:  # Whatever is wrong with the feed, the old prices stay.
        cause = str(error).partition("\n")[0] or type(error).__name__
        message = f"The prices were not updated, and the old ones stay: {cause}"
        raise TokenbookError(message) from error
    return PriceUpdate(today, sum(map(len, tables.values())))


def _with_dropped_models(tables: dict[str, list[Listing]], home: Path) -> dict[str, list[Listing]]:
    """Keep models that the feed no longer lists, because old calls still need their prices."""
    try:
        current = Catalog(home)
    except SettingsError:  # An update is how a damaged file is repaired.
        current = Catalog()
    merged = dict(tables)
    for name in current.table_names:
        fresh = tables.get(name, [])
        listed = {listing.model for listing in fresh}
        merged[name] = fresh + [old for old in current.listings(name) if old.model not in listed]
    return merged


def _validate(tables: dict[str, list[Listing]]) -> None:
    installed = Catalog()
    for name in FEATURED_TABLES:
        priced = [listing for listing in tables.get(name, ()) if _has_a_price(listing)]
        if len(priced) < len(installed.listings(name)) // 2:
            raise ValueError(f"the feed prices only {len(priced)} models of {name}")
    for listing in (listing for table in tables.values() for listing in table):
        listing.match.check()
        for card in listing.cards:
            bands = [*card.bands, *(band for tier in card.tier_bands.values() for band in tier)]
            for rate in (rate for band in bands for rate in band.rates.values()):
                if not rate.is_finite() or not 0 <= rate <= MAX_RATE:
                    raise ValueError(f"the feed gives {listing.model} a rate of {rate}")


def _has_a_price(listing: Listing) -> bool:
    return any(any(card.bands[0].rates.values()) for card in listing.cards)
