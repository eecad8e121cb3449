"""Prices the bounds of a request, which gives the size of its hold."""

from collections.abc import Sequence
from functools import lru_cache

from tokenbook.budgets.counters import Hold
from tokenbook.model.call import Call
from tokenbook.model.estimate import MAX_SIZE
from tokenbook.model.money import MAX_LINE_NANOS
from tokenbook.model.usage import RequestBounds, UsageBound, is_token_kind
from tokenbook.pricing.book import PriceBook, PricingInput, call_terms
from tokenbook.pricing.catalog import Catalog
from tokenbook.providers.registry import provider_named

FREE = Hold(0, 0)


# The tokens of all the answers and whether that is a guess, in place of the request's own figure.
Output = tuple[int, bool]


def estimate_hold(
    book: PriceBook, start: Call, request: RequestBounds, output: Output | None = None
) -> Hold | None:
    """The most that any model which may serve the call can cost. None if one has no price."""
    holds = holds_by_model(book, start, request, output).values()
    if len(holds) == 1:
        return next(iter(holds))
    priced = [hold for hold in holds if hold]
    if len(priced) < len(holds):
        return None
    return Hold(max(hold.nanos for hold in priced), max(hold.bounded_nanos for hold in priced))


def token_hold(request: RequestBounds, output: Output | None = None) -> Hold | None:
    """The most tokens that the call can use. None if its request shows nothing of its size."""
    totals = []
    for bounds in filter(None, (request.bounds, *request.fallbacks.values())):
        sizes = [_size(each, output) for each in bounds if any(map(is_token_kind, each.kinds))]
        bounded = sum(quantity for quantity, is_guess in sizes if not is_guess)
        totals.append((sum(quantity for quantity, _ in sizes), bounded))
    if not totals:
        return None
    total, bounded = (min(max(each), MAX_SIZE) for each in zip(*totals, strict=True))
    return Hold(max(total, 1), bounded)


def _size(bound: UsageBound, output: Output | None) -> tuple[int, bool]:
    return output if output and bound.is_output else (bound.quantity, bound.is_guess)


def holds_by_model(
    book: PriceBook, start: Call, request: RequestBounds, output: Output | None = None
) -> dict[str | None, Hold | None]:
    terms = call_terms(start, request.tier, request.region or start.region)
    pricing = PricingInput((), "final", start.model, start.time_ms, terms, start.key)
    models = [(start.model, request.bounds)] if start.model or not request.fallbacks else []
    holds = {}
    for model, bounds in (*models, *request.fallbacks.items()):
        hold = _hold(book, pricing, model, bounds, output)
        # A router that has no price of its own may choose the most expensive model.
        if not hold and (provider := provider_named(start.provider)).routes(model):
            chosen = _most_expensive(book.catalog, provider.prices.tables)
            hold = _hold(book, pricing, chosen, bounds, output)
        holds[model] = hold
    return holds


@lru_cache(maxsize=8)
def _most_expensive(catalog: Catalog, tables: tuple[str, ...]) -> str | None:
    listings = (listing for table in tables for listing in catalog.listings(table))
    rates = [(each.cards[-1].bands[0].rates.get("output", 0), each.model) for each in listings]
    return max(rates)[1] if rates else None


def _hold(
    book: PriceBook,
    pricing: PricingInput,
    model: str | None,
    bounds: Sequence[UsageBound],
    output: Output | None,
) -> Hold | None:
    if book.is_free(model, pricing):
        return FREE
    total = bounded = 0
    has_rates = False
    for bound in bounds:
        if rate := book.highest_rate(bound.model or model, bound, pricing):
            quantity, is_guess = _size(bound, output)
            has_rates, nanos = True, -(-quantity * rate.numerator // rate.denominator)
            total += nanos
            bounded += 0 if is_guess else nanos
        elif bound.is_essential:
            return None
    return Hold(min(total, MAX_LINE_NANOS), min(bounded, MAX_LINE_NANOS)) if has_rates else None
