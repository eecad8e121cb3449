"""The budgets of a home folder as they stand now."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing

from tokenbook.budgets.scope import blocking_scopes
from tokenbook.budgets.status import BudgetStatus, budget_statuses
from tokenbook.budgets.sync import claims_in_flight, have_ended, open_counters
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import now_ms
from tokenbook.services.context import AppContext


def current_standings(books: AppContext) -> list[BudgetStatus]:
    return budget_statuses(books.store, books.prices.settings, now_ms(), _held(books))


def _held(books: AppContext) -> Mapping[str, int]:
    settings = books.prices.settings
    if not (scopes := blocking_scopes(settings.budgets, settings.zone)):
        return {}
    try:
        with closing(open_counters(books.home, settings)) as counters:
            calls = counters.hold_times() if counters.exist else {}
            # The ledger has the cost of these, or counts them at their hold.
            ended = [call for call, is_over in have_ended(books.store, calls).items() if is_over]
            return counters.held_amounts(excluding=ended) if calls else {}
    except LedgerError:  # The ledger has the holds too, a moment later.
        held = Counter[str]()
        for call, claims in claims_in_flight(books.store, scopes, now_ms()):
            held.update({claim.key: call.held_nanos or 0 for claim in claims})
        return held
