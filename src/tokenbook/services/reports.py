"""Reports on spend: totals, why they changed, and what could be saved.

`explain` and `savings` import their modules when called, so that `report` starts quickly.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from tokenbook.ledger.query import Query
from tokenbook.ledger.reported_usage import NO_HISTORY, ReportedHistory, ledger_start_ms
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.periods import DAY_MS, now_ms
from tokenbook.reports.attribution import alternatives_to_feature
from tokenbook.reports.report import UNANSWERED_NOTE, Report, build_report
from tokenbook.services.context import AppContext

if TYPE_CHECKING:
    from tokenbook.reconcile.display_currency import DisplayCurrency
    from tokenbook.reports.explain import Explanation
    from tokenbook.reports.savings.result import Savings

SAVINGS_CACHE_FOLDER = "savings-cache"


def report_totals(context: AppContext, query: Query, with_history: bool = True) -> Report:
    """`with_history` adds what providers reported for the days before the ledger began."""
    history = _history(context, query) if with_history else NO_HISTORY
    return build_report(context.store, query, context.prices.catalog, history)


def _history(context: AppContext, *queries: Query) -> ReportedHistory:
    # A provider's day may begin up to a day before or after the query's day of the same date.
    start_ms = min(query.span_ms[0] for query in queries) - 2 * DAY_MS
    end_ms = max(query.span_ms[1] for query in queries) + 2 * DAY_MS
    end_ms = min(end_ms, ledger_start_ms(context.store) or now_ms() + DAY_MS)
    if start_ms >= end_ms or not (bills := context.store.read_bills(None, None, start_ms, end_ms)):
        return NO_HISTORY
    from tokenbook.reconcile.history import reported_usage

    return ReportedHistory(reported_usage(context.store, context.prices, bills, (start_ms, end_ms)))


def report_with_warnings(context: AppContext, query: Query) -> Report:
    """Add a note for each budget that is near or past its limit, and for unknown billing."""
    report = report_totals(context, query)
    if report.total.subscription_calls:
        from tokenbook.services.agent_billing import list_billing

        if names := [route.name for route in list_billing(context) if not route.billing]:
            report.notes.append(
                f"{UNANSWERED_NOTE}: the logs of {', '.join(names)} do not show how you pay. "
                f"Run `tokenbook billing {names[0]} billed` (or `subscription`)."
            )
    if context.settings.budgets:
        from tokenbook.services.status import budget_notes

        report.notes.extend(budget_notes(context.store, context.settings))
    return report


def choose_currency(
    context: AppContext, code: str | None, rate: str | None
) -> "DisplayCurrency | None":
    """Return the second currency that --currency and --rate ask for, if they ask for one."""
    if code is None and rate is None:
        return None
    from tokenbook.reconcile.display_currency import second_currency

    return second_currency(context.settings.dashboard, code, rate)


def suggest_grouping(context: AppContext, query: Query) -> str | None:
    """Offer automatic tags, if the calls have no feature and are not grouped by another tag."""
    if any(name.startswith((TAG_PREFIX, "user", "session")) for name in query.by):
        return None
    options = [f"`--by {name}`" for name in alternatives_to_feature(context.store, query)[:3]]
    if not options:
        return None
    others = f", or else {' or '.join(options[1:])}" if options[1:] else ""
    return f"Few or none of these calls have a feature. Try {options[0]}{others}."


def explain_change(
    context: AppContext,
    query: Query,
    against: str | None = None,
    top: int = 5,
    with_history: bool = True,
) -> "Explanation":
    """Compare the query's period with another, naming the `top` features, users and models."""
    from tokenbook.reports.comparison import choose_periods
    from tokenbook.reports.explain import explain

    periods = choose_periods(query, against)
    queries = [q for each in (periods, periods.fallback) if each for q in (each.before, each.after)]
    history = _history(context, *queries) if with_history else NO_HISTORY
    return explain(context.store, context.prices, periods, top, history)


def delete_savings_cache(home: Path) -> None:
    """The folder stays, since a dashboard may be filling it again already."""
    for file in (home / SAVINGS_CACHE_FOLDER).glob("*"):
        file.unlink(missing_ok=True)


def find_savings(context: AppContext, query: Query) -> "Savings":
    """Rank the ways to spend less. A query without dates covers the last 30 days."""
    from tokenbook.reports.savings.build import build_savings

    with context.store.reading():
        cache_folder = context.home / SAVINGS_CACHE_FOLDER
        return build_savings(context.store, context.prices, query, cache_folder, now_ms())
