"""Copies the rates of genai-prices into our cards. The only module that imports it."""

from datetime import UTC, date, datetime
from decimal import Decimal
from importlib.metadata import version
from typing import Any

from genai_prices import data, types

from tokenbook.core.periods import day_start_ms
from tokenbook.core.usage import is_token_kind
from tokenbook.pricing.cards import Band, Card, Listing, Match

# Their name for a rate: our kind, and how many of our units their price is for.
_KINDS = {
    "input_mtok": ("input", 1),
    "input_audio_mtok": ("input_audio", 1),
    "input_image_mtok": ("input_image", 1),
    "input_video_mtok": ("input_video", 1),
    "cache_read_mtok": ("cache_read", 1),
    "cache_audio_read_mtok": ("cache_read_audio", 1),
    "cache_image_read_mtok": ("cache_read_image", 1),
    "cache_write_mtok": ("cache_write", 1),
    "cache_write_1h_mtok": ("cache_write_1h", 1),
    "output_mtok": ("output", 1),
    "output_audio_mtok": ("output_audio", 1),
    "output_image_mtok": ("output_image", 1),
    "output_video_mtok": ("output_video", 1),
    "web_searches_kcount": ("web_search", 1000),
    "storage_searches_kcount": ("file_search", 1000),
    "input_document_kpages": ("page", 1000),
}
_TIER_SELECTORS = ("processing", "service_tier", "speed")
_LONG_AGO = date(2000, 1, 1)


def compile_catalog() -> dict[str, list[Listing]]:
    source = f"genai-prices {version('genai-prices')}"
    return {
        provider.id: [_listing(model, source) for model in provider.models]
        for provider in data.providers
    }


def _listing(model: types.ModelInfo, source: str) -> Listing:
    dated: list[Any] = [] if isinstance(model.prices, types.ModelPrice) else model.prices
    changes = {
        entry.constraint.start_date
        for entry in [*dated, *(model.price_variants or ())]
        if isinstance(entry.constraint, types.StartDateConstraint)
    }
    cards = tuple(_card(model, since, source) for since in [None, *sorted(changes)])
    return Listing(model.id.lower(), _match(model.match), cards)


def _card(model: types.ModelInfo, since: date | None, source: str) -> Card:
    moment = datetime.combine(since or _LONG_AGO, datetime.min.time(), UTC)
    standard = _prices(model.get_prices(moment))
    tier_bands = {}
    for variant in model.price_variants or ():
        tiers = [variant.when[key] for key in _TIER_SELECTORS if key in variant.when]
        active = variant.constraint is None or variant.constraint.active(moment)
        if tiers and active and _prices(variant.prices):
            prices = _prices(model.get_prices(moment, variant.when))
            tier_bands[str(tiers[0])] = _bands(prices, standard)
    return Card(
        source=source,
        bands=_bands(standard, standard),
        since_ms=day_start_ms(since) if since else None,
        tier_bands=tier_bands,
    )


def _prices(prices: types.ModelPrice) -> dict[str, Any]:
    return {key: price for key, price in vars(prices).items() if price is not None}


def _steps(price: Any) -> list[tuple[int, Decimal]]:
    if isinstance(price, types.TieredPrices):
        return [(0, price.base), *((tier.start, tier.price) for tier in price.tiers)]
    return [(0, price)]


def _rate_above(price: Any, threshold: int) -> Decimal:
    return [rate for start, rate in _steps(price) if start <= threshold][-1]


def _bands(prices: dict[str, Any], standard: dict[str, Any]) -> tuple[Band, ...]:
    if not prices:  # Their way of listing a free model.
        return (Band(0, {"input": Decimal(0), "cache_read": Decimal(0), "output": Decimal(0)}),)
    thresholds = {start for p in [*prices.values(), *standard.values()] for start, _ in _steps(p)}
    bands = []
    for threshold in sorted(thresholds):
        rates = {}
        for key in prices.keys() & _KINDS.keys():
            kind, units = _KINDS[key]
            rate = _rate_above(prices[key], threshold)
            base = standard.get(key)
            is_flat = not isinstance(prices[key], types.TieredPrices)
            if is_flat and is_token_kind(kind) and base and _rate_above(base, 0):
                # Long context multiplies a tier's rate too, also where only one is listed.
                rate = rate * _rate_above(base, threshold) / _rate_above(base, 0)
            rates[kind] = rate / units
        bands.append(Band(threshold, rates))
    return tuple(bands)


def _match(clause: Any) -> Match:
    ((operator, operand),) = vars(clause).items()
    if isinstance(operand, list):
        return Match(operator.rstrip("_"), clauses=tuple(map(_match, operand)))
    return Match(operator, operand if operator == "regex" else operand.lower())
