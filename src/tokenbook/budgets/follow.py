"""Keeps the counters level with the ledger, which has all spend, whichever way it came in."""

from collections.abc import Iterable, Iterator
from datetime import date, tzinfo

from tokenbook.budgets.claims import Claim, SyncState
from tokenbook.budgets.counters import Counters
from tokenbook.budgets.scope import BudgetScope, blocking_scopes
from tokenbook.config.sections import Budget
from tokenbook.ledger.query import Group, Query
from tokenbook.ledger.store import SpendChanges, Store
from tokenbook.model.periods import DAY_MS, HOUR_MS, day_start_ms, now_ms

# A call's start is journalled before its hold, so a hold with no row has lost it to a power cut.
_ORPHAN_MS = HOUR_MS // 6


def follow_ledger(
    store: Store, counters: Counters, budgets: Iterable[Budget], zone: tzinfo
) -> None:
    """The store must have caught up with the journals."""
    scopes = {scope.id: scope for scope in blocking_scopes(budgets, zone)}
    spend_changes = store.spend_changes
    assert spend_changes, "A shared ledger has no lock to follow it under."
    if not (scopes or counters.exist or spend_changes.mark()):
        return
    # Under the ledger's lock: no call can end, and no other process follow, meanwhile.
    with store.writing():
        before, mark, time_ms = counters.sync_state(), spend_changes.mark(), now_ms()
        is_in_step = mark and (before.mark, before.zone) == (mark, str(zone))
        kept = before.scope_ids & scopes.keys() if is_in_step else frozenset()
        spend: dict[str, tuple[int, int | None]] = {}
        for scope in scopes.values():
            found = (
                _changes(spend_changes, scope)
                if scope.id in kept
                else _totals(store, scope, time_ms)
            )
            for key, nanos, expires_ms in by_key(scope, found):
                spend[key] = spend.get(key, (0,))[0] + nanos, expires_ms
        calls = counters.calls()
        known = store.have_ended(calls)
        ended = [
            id_ for id_, taken in calls.items() if known.get(id_, taken < time_ms - _ORPHAN_MS)
        ]
        if not scopes:
            spend_changes.stop()
            mark = None
        elif not mark or spend_changes.are_waiting():
            mark = spend_changes.start_afresh()
        # If the ledger's commit then fails, the marks differ and all is counted again.
        after = SyncState(mark, str(zone), frozenset(scopes), time_ms)
        counters.apply_sync(before, after, kept, spend, ended)


def grouping(scope: BudgetScope) -> tuple[str, ...]:
    period = scope.budget.period
    return scope.dimensions if period == "total" else (*scope.dimensions, period)


def _changes(spend_changes: SpendChanges, scope: BudgetScope) -> Iterable[tuple[Group, int]]:
    return spend_changes.totals(grouping(scope), scope.zone).items()


def _totals(store: Store, scope: BudgetScope, time_ms: int) -> Iterable[tuple[Group, int]]:
    # From a minute ago, for a call that began just before the period did.
    since = scope.period_at(time_ms - 60_000).first_day
    return store.spend(Query(grouping(scope), since=since, zone=scope.zone)).items()


def by_key(
    scope: BudgetScope, found: Iterable[tuple[Group, int]]
) -> Iterator[tuple[str, int, int | None]]:
    expiries: dict[Group, int | None] = {(): None}
    for value, period, nanos in scope.allowances_in(found):
        if period not in expiries:
            first_day = date.fromisoformat(f"{period[0]}-01"[:10])
            expiries[period] = _expiry_of(scope, day_start_ms(first_day, scope.zone))
        if nanos:
            yield scope.key(period[0] if period else "total", value), nanos, expiries[period]


def claim_on(scope: BudgetScope, value: str, time_ms: int) -> Claim:
    key = scope.key(scope.period_at(time_ms).name, value)
    return Claim(key, scope.limit_nanos, _expiry_of(scope, time_ms))


def _expiry_of(scope: BudgetScope, time_ms: int) -> int | None:
    resets_ms = scope.period_at(time_ms).resets_ms
    return resets_ms and resets_ms + DAY_MS
