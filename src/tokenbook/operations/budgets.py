"""The budgets of a home folder as they stand now."""

from contextlib import closing

from tokenbook.budgets.counters import Counters
from tokenbook.budgets.standing import Standing, standings
from tokenbook.core.periods import now_ms
from tokenbook.operations.books import Books


def current_standings(books: Books) -> list[Standing]:
    with closing(Counters(books.home)) as counters:
        calls = counters.calls() if counters.are_in_use else {}
        # The ledger has the cost of these, or counts them at their hold.
        ended = [call for call, has_ended in books.store.have_ended(calls).items() if has_ended]
        held = counters.held(but=ended) if calls else {}
    return standings(books.store, books.prices.settings, now_ms(), held)
