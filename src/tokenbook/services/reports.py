"""Reports on spend: totals, why they changed, and what could be saved.

`explain` and `savings` import their modules when called, so that `report` starts quickly.
"""

from typing import TYPE_CHECKING

from tokenbook.ledger.query import Query
from tokenbook.model.periods import now_ms
from tokenbook.reports.report import Report, build_report
from tokenbook.services.context import AppContext

if TYPE_CHECKING:
    from tokenbook.reports.explain import Explanation
    from tokenbook.reports.savings.result import Savings

SAVINGS_CACHE_FOLDER = "savings-cache"


def report_totals(context: AppContext, query: Query) -> Report:
    return build_report(context.store, query, context.prices.catalog)


def explain_change(
    context: AppContext, query: Query, against: str | None = None, top: int = 5
) -> "Explanation":
    """Compare the query's period with another, naming the `top` features, users and models."""
    from tokenbook.reports.comparison import choose_periods
    from tokenbook.reports.explain import explain

    return explain(context.store, context.prices, choose_periods(query, against), top)


def find_savings(context: AppContext, query: Query) -> "Savings":
    """Rank the ways to spend less. A query without dates covers the last 30 days."""
    from tokenbook.reports.savings.build import build_savings

    with context.store.reading():
        cache_folder = context.home / SAVINGS_CACHE_FOLDER
        return build_savings(context.store, context.prices, query, cache_folder, now_ms())
