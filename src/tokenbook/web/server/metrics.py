"""The ledger's totals for Prometheus.

All are gauges. A reprice, or a late result, can lower a total, and Prometheus would take the fall
of a counter for a restart and count everything again.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import astuple
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tokenbook.budgets.status import BudgetStatus
from tokenbook.ledger.ingest import calls_in_flight, unstored_bytes
from tokenbook.ledger.opening import open_store
from tokenbook.ledger.query import Query, Totals
from tokenbook.ledger.store import Store
from tokenbook.model.call import TOKEN_FIELDS
from tokenbook.model.errors import TokenbookError
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.reports.report import ReportLine
from tokenbook.services.budgets import current_standings
from tokenbook.services.context import AppContext
from tokenbook.web.books import books_for

MOST_SERIES = 100
OTHER = "(other)"
_MODEL, _FEATURE = ("provider", "model"), ("feature",)

# A sample's label values, and its value. One that is not known is left out.
Sample = tuple[Sequence[object], float | None]


class _Scrape(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def metrics(request: Request) -> Response:
    try:
        backlog = _backlog(request)  # First, since opening the books stores it.
        with books_for(request) as books:
            families = [backlog, *_from_ledger(books)]
    except TokenbookError as error:
        return PlainTextResponse(f"{error}\n", 503)
    return Response(generate_latest(_Scrape(families)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _gauge(name: str, text: str, labels: Sequence[str], samples: Iterable[Sample]) -> Metric:
    family = GaugeMetricFamily(f"tokenbook_{name}", text, labels=labels)
    for values, value in samples:
        if value is not None:
            family.add_metric([str(each or "") for each in values], value)
    return family


def _dollars(nanos: int | None) -> float | None:
    """Prometheus has only floats. Nothing is computed from this one."""
    return None if nanos is None else nanos / NANOS_PER_USD


def _backlog(request: Request) -> Metric:
    shelf = request.app.state.shelf
    home, prices = shelf.home, shelf.refresh()
    with open_store(home, prices.reprice, prices.settings.store_service) as store:
        waiting = unstored_bytes(home, store)
    text = "Bytes of the journals that were not yet stored when this scrape came."
    return _gauge("journal_backlog_bytes", text, (), [((), waiting)])


def _from_ledger(books: AppContext) -> Iterator[Metric]:
    store = books.store
    models = _dearest(store, _MODEL)
    yield from _spend("", _MODEL, models)
    yield from _spend("feature_", _FEATURE, _dearest(store, _FEATURE))
    yield from _tokens_and_times(models)
    text = "Calls that have been sent and have not ended. They are not priced yet."
    yield _gauge("calls_in_flight", text, (), [((), calls_in_flight(store))])
    yield from _budgets(current_standings(books))


def _dearest(store: Store, by: tuple[str, ...]) -> list[ReportLine]:
    """Callers choose these names, so the cheapest of very many become one line."""
    found, other = store.totals(Query(by)), (OTHER,) * len(by)
    rest = [found.pop(other)] if other in found else []  # Or two series would have that name.
    lines = [ReportLine(*each) for each in found.items()]
    lines.sort(key=lambda line: (-line.totals.cost_nanos, -line.totals.calls))
    if rest := rest + [line.totals for line in lines[MOST_SERIES:]]:
        sums = map(sum, zip(*map(astuple, rest), strict=True))
        lines[MOST_SERIES:] = [ReportLine(other, Totals(*sums))]
    return lines


def _spend(prefix: str, labels: Sequence[str], lines: list[ReportLine]) -> Iterator[Metric]:
    figures: dict[str, tuple[str, Callable[[ReportLine], float | None]]] = {
        "calls": ("Calls in the ledger.", lambda line: line.totals.calls),
        "errors": ("Calls that ended with an error.", lambda line: line.totals.errors),
        "cost_usd": ("The known cost of the calls.", lambda line: _dollars(line.cost_nanos)),
        "calls_not_priced": (
            "Calls whose cost is an estimate, a lower bound or unknown.",
            lambda line: line.totals.calls - line.totals.priced,
        ),
    }
    for name, (text, figure) in figures.items():
        yield _gauge(prefix + name, text, labels, [(line.group, figure(line)) for line in lines])


def _tokens_and_times(models: list[ReportLine]) -> Iterator[Metric]:
    tokens = [
        ((*line.group, name.removesuffix("_tokens")), count)
        for line in models
        for name, count in line.figures().items()
        if name in TOKEN_FIELDS
    ]
    text = "Tokens. Input includes the cache kinds, and output includes reasoning."
    yield _gauge("tokens", text, (*_MODEL, "kind"), tokens)
    for name, end in (("latency", "the end of the reply"), ("first_token", "the first token")):
        timed = [(line.group, getattr(line.totals, f"{name}_known")) for line in models]
        seconds = [(line.group, getattr(line.totals, f"{name}_ms") / 1000) for line in models]
        yield _gauge(f"{name}_calls", f"Calls that were timed to {end}.", _MODEL, timed)
        yield _gauge(f"{name}_seconds", f"The sum of their times to {end}.", _MODEL, seconds)


def _budgets(found: list[BudgetStatus]) -> Iterator[Metric]:
    """Of a budget with many allowances, the fullest: users are too many to be labels."""
    for name, text in {
        "limit": "The limit.",
        "spent": "Spent in this period.",
        "assumed": "Counted for calls that may have cost more than is known.",
        "held": "Set aside for calls in flight.",
        "remaining": "What is left; below zero when overspent.",
        "forecast": "What will be used by the end of the period, at the recent pace.",
    }.items():
        amounts = [
            ([each.budget.name], _dollars(getattr(each.allowances[0], f"{name}_nanos")))
            for each in found
        ]
        yield _gauge(f"budget_{name}_usd", text, ["budget"], amounts)
    used_up = [
        ([each.budget.name], sum(one.used_nanos >= one.limit_nanos for one in each.allowances))
        for each in found
    ]
    yield _gauge("budget_allowances_used_up", "Allowances at their limit.", ["budget"], used_up)
