"""Works out how long a call's output can be, and what its input and each output token cost."""

from tokenbook.budgets.counters import Hold
from tokenbook.budgets.hold_size import FREE, estimate_hold, holds_by_model, token_hold
from tokenbook.budgets.sharing import MIN_CAP_TOKENS, CallCost
from tokenbook.model.holds import ALL_TOKENS, HoldRequest
from tokenbook.model.units import REQUESTS, USD, Unit
from tokenbook.model.usage import RequestBounds
from tokenbook.pricing.book import PriceBook

# The longest output assumed for a model that the price lists do not describe. While there is room
# for half of that, such a model is given no cap, since it might reject one.
_UNKNOWN_MODEL_TOKENS = 131_072
# The output assumed for a turn of a spoken session, which is over six minutes of speech.
SPOKEN_TOKENS = 8192
_ONE_REQUEST = Hold(1, 1)


def _longest_output(book: PriceBook, bounds: RequestBounds) -> tuple[int, bool]:
    """The tokens to hold for each answer, and whether the call may produce more."""
    output = bounds.output
    assert output is not None
    if output.cap:
        return output.cap, False
    if chosen := book.settings.holds.output_tokens:
        return chosen, True
    if not output.can_be_capped and any("output_audio" in each.kinds for each in bounds.bounds):
        return SPOKEN_TOKENS, True
    return output.longest or _UNKNOWN_MODEL_TOKENS, False


def worst_case(book: PriceBook, request: HoldRequest, unit: Unit) -> Hold | None:
    """The most that the call can cost if its request is not changed. None if it has no price."""
    if unit == REQUESTS:
        return _ONE_REQUEST
    bounds, output = request.bounds, None
    if bounds.output and not bounds.output.cap:
        tokens, is_guess = _longest_output(book, bounds)
        output = tokens * bounds.output.answers, is_guess
    if unit == USD:
        return estimate_hold(book, request.start, bounds, output)
    return token_hold(bounds, output)


def call_cost(
    book: PriceBook, request: HoldRequest, unit: Unit, likely_tokens: int, recent_answers: int = 0
) -> CallCost:
    """Price the input and the output apart, for a call whose worst case has a price."""
    start, bounds, output = request.start, request.bounds, request.bounds.output
    if output is None or unit == REQUESTS:
        return CallCost(worst_case(book, request, unit) or FREE)
    no_output, rate, may_draw = (0, False), 10**6 * output.answers, False
    if unit == USD:
        input_hold = estimate_hold(book, start, bounds, no_output) or FREE
        # Each fallback model has its own rates.
        without = holds_by_model(book, start, bounds, no_output)
        with_million = holds_by_model(book, start, bounds, (rate, False))
        rate = max((with_million[m] or FREE).nanos - (without[m] or FREE).nanos for m in without)
        may_draw = _may_draw(book, request, with_million)
    else:
        input_hold = token_hold(bounds, no_output) or FREE
    tokens, is_guess = _longest_output(book, bounds)
    may_cap = request.terms.may_cap and output.can_be_capped and rate and not is_guess
    # A cap must leave room for an answer after the thinking.
    min_cap = max(MIN_CAP_TOKENS, output.thinking_budget and output.thinking_budget + 1024)
    is_known = output.highest_cap is not None
    return CallCost(
        input_hold,
        rate,
        tokens,
        bool(output.cap),
        is_guess,
        min_cap if may_cap else None,
        output.highest_cap or max(likely_tokens, MIN_CAP_TOKENS),
        ALL_TOKENS if is_known else _UNKNOWN_MODEL_TOKENS // 2,
        0 if book.settings.holds.output_tokens else output.thinking_budget,
        likely_tokens,
        output.reasons_unseen,
        may_draw,
        None if book.settings.holds.output_tokens else recent_answers,
    )


def _may_draw(book: PriceBook, request: HoldRequest, holds: dict[str | None, Hold | None]) -> bool:
    """Whether a model has a higher rate for images. `holds` are for a million tokens an answer."""
    bounds = request.bounds
    assert bounds.output is not None
    output = 10**6 * bounds.output.answers, False
    return holds_by_model(book, request.start, bounds.with_text_output(), output) != holds
