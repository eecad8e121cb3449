"""Prunes old calls and erases users, across the ledger, budgets, alerts and caches."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from datetime import date, datetime, timedelta

import msgspec

from tokenbook.alerts.state import purge_alerts
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.sync import open_counters
from tokenbook.budgets.terms import CREDIT, StoredAllowance, StoredCredit
from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.keys.roles import OWNER
from tokenbook.keys.store import KeyStore, files_to_move_in
from tokenbook.ledger.bodies import BodyStore
from tokenbook.ledger.changes.log import Change, split_name
from tokenbook.ledger.opening import catch_up
from tokenbook.ledger.parallel import map_spans
from tokenbook.ledger.query import NOT_SUMMARIES, Filter, Query
from tokenbook.ledger.retention.erasure import ERASED, Erasure, erase_from_journals, erase_rows
from tokenbook.ledger.retention.pruning import PRUNED, Pruner
from tokenbook.model.call import BILLED, TAG_PREFIX, Call, parse_dimension
from tokenbook.model.errors import Conflict, InputError, LedgerError, NotFound
from tokenbook.model.money import to_nanos
from tokenbook.model.periods import now_ms
from tokenbook.model.units import UNITS, USD, format_amount
from tokenbook.model.usage import SETTLED
from tokenbook.reconcile.statement import retention as closed_months
from tokenbook.reports.report import ReportFigures, sum_totals
from tokenbook.services.admin import AdminContext
from tokenbook.services.allowances import get_credit
from tokenbook.services.context import AppContext
from tokenbook.services.erased_changes import ChangeErasure, users_with_terms
from tokenbook.services.reports import delete_savings_cache

# Begins the name of a folder in which `restore` keeps what it replaced.
REPLACED_PREFIX = "before-restore-"


class PrunePreview(msgspec.Struct, frozen=True):
    """The calls that pruning turns into summaries, and how many stay because they are pending."""

    total: ReportFigures
    pending: int
    closed_months: list[str]


class ErasureResult(msgspec.Struct):
    """What erasing a user changed, or would change."""

    calls: int = 0
    not_priced: int = 0
    cost_nanos: int = 0
    in_flight: int = 0
    # Other users' calls that have the name in a tag or a session.
    mentions: int = 0
    # The calls that keep the word because it may mean something else. None if it goes everywhere.
    spared: int | None = None
    # By budget, this period's spend that stops being counted, and that starts being counted.
    freed: Counter[str] = msgspec.field(default_factory=Counter)
    charged: Counter[str] = msgspec.field(default_factory=Counter)
    # The names of the tags whose values stay on the user's summaries.
    kept_tags: set[str] = set()
    # The hand-edited files that have the name.
    settings_files: list[str] = []
    # How many entries of the change log lose the name.
    changes: int = 0
    # Each of the user's own limits and credits, which are deleted, in words.
    own_terms: list[str] = []
    # The objects that keep the name because they are in force, as in "key search".
    in_force: list[str] = []
    is_in_closed_months: bool = False


def fields_to_forget(arguments: Iterable[str]) -> list[str]:
    names = [parse_dimension(name) for argument in arguments for name in argument.split(",")]
    for name in names:
        if name not in ("user", "session") and not name.startswith(TAG_PREFIX):
            raise InputError(f"Summaries keep {name}. They can forget user, session and tag:NAME.")
    return list(dict.fromkeys(names))


def preview_prune(context: AppContext, before: date, forget: Collection[str]) -> PrunePreview:
    """Raise InputError for a future day, or if a budget still needs a field to forget."""
    settings = context.settings
    if before > datetime.now(settings.zone).date():
        raise InputError(f"{before} has not come yet. The latest day for --before is today.")
    for budget in settings.budgets:
        scope = BudgetScope(budget, settings.zone)
        first_day = scope.period_at(now_ms()).first_day or date.min
        if first_day < before and (needed := set(forget).intersection(scope.dimensions)):
            raise InputError(
                f"The budget {budget.name!r} still counts those calls by their {min(needed)}, so "
                "it cannot be forgotten. Choose an earlier day, or change the budget."
            )
    query = Query(until=before - timedelta(1), zone=settings.zone)
    closed = closed_months.fields_that_rules_need(context.store, query.span_ms[1])
    for month, fields in closed.items():
        if needed := fields.intersection(forget):
            raise InputError(
                f"{month} was closed with a rule that divides its invoices by {min(needed)}, so it "
                "cannot be forgotten. Choose an earlier day, or leave it out of --forget."
            )
    if not forget and context.store.has_summaries(query):
        query = msgspec.structs.replace(query, where=(NOT_SUMMARIES,))
    pending = context.store.count_pending(query)
    # Without a condition on the status, the daily totals can answer.
    where = (
        (*query.where, Filter("usage_status", ("pending",), exclude=True))
        if pending
        else query.where
    )
    total = sum_totals(context.store.totals(msgspec.structs.replace(query, where=where)).values())
    return PrunePreview(total.figures(), pending, list(map(str, closed)))


def prune(context: AppContext, before: date, forget: Collection[str]) -> None:
    period = Query(until=before - timedelta(1), zone=context.settings.zone)
    _pruner(context).prune(period, forget, map_spans)
    if forget:
        closed_months.forget_in_closed_months(context.store, period.span_ms[1], forget)
    context.store.purge(None)
    delete_savings_cache(context.home)


def _pruner(context: AppContext) -> Pruner:
    bodies = BodyStore(context.home, context.settings.bodies)
    return Pruner(context.store, bodies, context.prices.band_thresholds)


def erase(
    context: AppContext,
    name: str,
    forget: list[str],
    everywhere: bool,
    apply: bool,
    repeats_ms: int | None = None,
) -> ErasureResult:
    """Remove a user's name from the home folder and keep the totals. It is safe to repeat.

    `repeats_ms` is the time of an erasure that is being made again, in a restored backup.
    """
    if not name or name in (ERASED, PRUNED):
        raise InputError(f"{name!r} is not a user. `tokenbook report --by user` lists them.")
    forget = [field for field in forget if field not in ("user", "session")]  # Always erased.
    time_ms = repeats_ms or now_ms()
    users = [user for (user,) in context.store.totals(Query(("user",))) if isinstance(user, str)]
    users += users_with_terms(context.store.changes, context.settings.budgets)
    # `widest` also matches the mentions that are spared, so that they can be counted.
    erasure, widest = (Erasure(name, time_ms, each, users) for each in (everywhere, True))
    settings, pruner = context.settings, _pruner(context)
    scopes = [BudgetScope(budget, settings.zone) for budget in settings.budgets]
    result = ErasureResult(spared=None if erasure.everywhere else 0)
    if apply:
        KeyStore(context.home, context.store.changes)  # It moves any file's keys into the log.
    if repeats_ms is None:  # What is left of a credit is known only while the calls have the name.
        own = ChangeErasure(context.store.changes, erasure, settings.budgets).own_terms
        result.own_terms = [_describe_terms(context, change) for change in own]
    for batch in widest.touched_rows(context.store):
        rows = list(filter(erasure.touches, batch))
        for row in rows:
            cleared = erasure.cleared(row.call, forget)
            _count_call(result, erasure.owns(row), row.call, cleared)
            _count_budget_changes(result, scopes, row.call, cleared)
        if result.spared is not None:
            rewritten = (erasure.rewritten(row, forget) for row in batch)
            result.spared += sum(row.call.weight for row in rewritten if widest.touches(row))
        if apply and rows:
            erase_rows(pruner, rows, erasure, forget)
    in_log = ChangeErasure(context.store.changes, erasure, settings.budgets, bool(result.spared))
    result.changes, result.in_force = len(in_log.rewritten), in_log.in_force
    if apply:
        in_log.apply(forget)
    # This follows the log's entry, which stops a close that read the calls with the name in them.
    in_closed = closed_months.erase_from_closed_months(context.store, erasure, forget, apply)
    result.is_in_closed_months = in_closed
    if apply:
        try:
            _erase_copies(context, pruner.bodies, erasure)
        except OSError as error:
            problem = f"{error.filename} may still hold the name: {error.strerror}."
            raise LedgerError(f"{problem} Run this again.") from error
    for file in (context.home / SETTINGS_FILE, *files_to_move_in(context.home)):
        if file.exists() and erasure.is_in(file.read_text("utf-8")):
            result.settings_files.append(str(file))
    return result


def _describe_terms(context: AppContext, change: Change) -> str:
    budget, value, *credit_id = split_name(change.name)
    owner = f"of {value!r} in the budget {budget!r}"
    if change.kind != CREDIT:
        own = change.decode(StoredAllowance)
        limits = ((own.limit_in(unit), unit) for unit in UNITS)
        terms = [f"limit {format_amount(n, unit)}" for n, unit in limits if n is not None]
        return f"The {' and '.join(terms + [f'anchor {own.anchor}'] * bool(own.anchor))} {owner}"
    amount = format_amount(to_nanos(change.decode(StoredCredit).amount_usd), USD)
    admin = AdminContext(context.home, context.prices, context.store, actor=OWNER.name)
    with suppress(NotFound, Conflict):  # The budget may be gone, or have no `per` any more.
        left = get_credit(admin, budget, value, credit_id[0]).remaining_usd
        amount += f", with {format_amount(to_nanos(left), USD)} left"
    return f"The credit {credit_id[0]!r} {owner}: {amount}"


def _count_call(result: ErasureResult, is_own: bool, call: Call, cleared: Call) -> None:
    if not is_own:
        result.mentions += call.weight
    elif call.usage_status != SETTLED:
        result.calls += call.weight
        result.not_priced += call.weight * (call.cost_status != "priced")
        result.in_flight += bool(call.writer)
        result.cost_nanos += call.cost_nanos or 0
        result.kept_tags.update(tag for tag, v in cleared.tags.items() if v not in (ERASED, PRUNED))


def _count_budget_changes(
    result: ErasureResult, scopes: list[BudgetScope], call: Call, cleared: Call
) -> None:
    if call.billing != BILLED or not (nanos := (call.cost_nanos or 0) + call.assumed_nanos):
        return
    for scope in () if call.is_undated_import else scopes:
        old, new = scope.allowance_of(call), scope.allowance_of(cleared)
        if old != new and call.time_ms >= (scope.period_at(now_ms()).starts_ms or 0):
            (result.charged if old is None else result.freed)[scope.budget.name] += nanos


def _erase_copies(context: AppContext, bodies: BodyStore, erasure: Erasure) -> None:
    """Remove the name from the journals and from everything that is derived from the calls."""
    home, store, settings = context.home, context.store, context.settings
    if erasure.everywhere:
        bodies.erase_where(erasure.is_in)
    catch_up(home, store)
    store.purge(erasure.name.is_part_of)
    # This comes after the purge, which waits for every reader that could still see the name.
    erase_from_journals(home, store, erasure)
    delete_savings_cache(home)
    with closing(open_counters(home, settings)) as counters:
        counters.purge(erasure.is_in_allowance)
    purge_alerts(home, settings, erasure.is_in_alert)
