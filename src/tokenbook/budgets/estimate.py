"""What to hold for a call: its bounds, at the rates that would really apply."""

from tokenbook.budgets.claims import Hold
from tokenbook.model.call import Call
from tokenbook.model.usage import Ceiling
from tokenbook.pricing.book import MAX_LINE_NANOS, PriceBook, PricingInput, terms_of
from tokenbook.pricing.tariff import rate_in

FREE = Hold(0, 0)


def hold_for(book: PriceBook, start: Call, ceiling: Ceiling) -> Hold | None:
    """None if the call cannot be priced."""
    terms = terms_of(start, ceiling.tier, ceiling.region or start.region)
    bill = PricingInput((), "final", start.model, start.time_ms, terms, start.key)
    if book.is_free(start.model, bill):
        return FREE
    own = book.tariffs(start.model, bill)
    most = bounded = 0
    has_rates = False
    for bound in ceiling.bounds:
        tariffs = book.tariffs(bound.model, bill) if bound.model else own
        dearest = -1
        for kind in bound.kinds:
            if rate := rate_in(tariffs, kind, bound.context_tokens):
                dearest = max(dearest, -(-bound.quantity * rate.numerator // rate.denominator))
        if dearest >= 0:
            has_rates = True
            most += dearest
            bounded += 0 if bound.is_guess else dearest
        elif bound.is_essential:
            return None
    return Hold(min(most, MAX_LINE_NANOS), min(bounded, MAX_LINE_NANOS)) if has_rates else None


def listed_name(book: PriceBook, start: Call) -> str | None:
    """The model that an alias or a deployment stands for, as its replies are likely to name it."""
    offers = start.model and book.offers(terms_of(start, None, None), start.model)
    return offers[0].model if offers else start.model
