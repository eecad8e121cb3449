"""What a home folder's calls could save."""

from tokenbook.ledger.query import Query
from tokenbook.model.periods import now_ms
from tokenbook.reports.savings.build import build_savings
from tokenbook.reports.savings.result import Savings
from tokenbook.services.context import AppContext

CACHE_FOLDER = "savings-cache"


def find_savings(books: AppContext, query: Query) -> Savings:
    """With no dates in the query, for the last 30 days."""
    with books.store.reading():
        return build_savings(books.store, books.prices, query, books.home / CACHE_FOLDER, now_ms())
