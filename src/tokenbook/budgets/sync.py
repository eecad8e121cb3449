"""The counters that the settings name, and the turns that processes take to keep them level.

The home folder's own ledger and counters are followed under the ledger's lock (`follow.py`). With
either on a server there is no such lock. A lease then saves work, and each step is safe without
it, since the counters take a step only from the mark at which it was begun.
"""

import os
import platform
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import tzinfo
from pathlib import Path
from time import monotonic

from tokenbook.budgets.claims import Claim, Hold, SyncState
from tokenbook.budgets.counters import Counters, open_counters
from tokenbook.budgets.follow import claim_on, follow_ledger
from tokenbook.budgets.scope import BudgetScope, blocking_scopes
from tokenbook.budgets.spend import Tally
from tokenbook.config.settings import Settings
from tokenbook.ledger.location import location_of
from tokenbook.ledger.opening import translate_sqlite_errors
from tokenbook.ledger.store import Store
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError
from tokenbook.model.merge import lost_record
from tokenbook.model.periods import HOUR_MS, now_ms

# A hold with no result after this long counts as spent. A result that comes later replaces that.
OVERDUE_MS = HOUR_MS // 2
# When the counters have lost their holds, the time that proxies get to answer the roll call.
GRACE_SECONDS = 1.5
# A follower rests this many times as long as its last round took.
_REST = 5
_LONGEST_REST_SECONDS = 30
_IDS_AT_ONCE = 5000
_TAKEOVER_MS = 5000
_NEVER_REACHED = "a server that this home folder has yet to reach"
_ANOTHER_LEDGER = (
    "The server in `counters` holds the budgets of another ledger. Give all proxies the same "
    "`store`, or this one another database number in `counters`."
)

# Gives the store once it has caught up with the journals of this home folder.
OpenLedger = Callable[[], AbstractContextManager[Store]]


class CounterSync:
    def __init__(self, home: Path, is_tended: bool = False, is_lasting: bool = False) -> None:
        """One that `is_lasting` keeps its turn between rounds. `is_tended` is the gate's."""
        self._home, self._is_tended, self._is_lasting = home, is_tended, is_lasting
        self._name, self._settings = f"{platform.node()} {home.resolve()}", Settings()
        self._counters: Counters | None = None
        # Which ledger the counters follow, unless both are the home folder's files.
        self._ledger: str | None = None
        self._tally, self._mark = Tally(), ""
        self._has_seen_counts = False
        self._rests_until = self._grace_until = 0.0

    def configure(self, settings: Settings) -> None:
        if (settings.store, settings.counters) != (self._settings.store, self._settings.counters):
            self.close()
            self._counters, self._has_seen_counts = None, False
        self._settings = settings
        if settings.store:  # By its id, since two servers may have databases of one name.
            with translate_sqlite_errors(self._home):
                location = location_of(self._home)
            self._ledger = location.ledger_id if location else _NEVER_REACHED
        else:
            self._ledger = self._name if settings.counters_service else None

    @property
    def counters(self) -> Counters:
        """Raises SettingsError if the settings leave none that can be trusted."""
        if not self._counters:
            self._settings.require_counters("`block` budgets and jobs' limits")
            self._counters = open_counters(self._home, self._settings, self._is_tended)
        return self._counters

    @property
    def is_needed(self) -> bool:
        settings = self._settings
        if any(budget.action == "block" for budget in settings.budgets):
            return True
        return bool(settings.counters or not settings.store) and self.counters.exist

    def close(self) -> None:
        if self._counters:
            if self._is_lasting:
                self._counters.release_lease()
            self._counters.close()

    def sync_state(self) -> SyncState:
        """With nothing counted, if it is another ledger's."""
        progress = self.counters.sync_state()
        if progress.ledger != self._ledger:
            progress = SyncState(progress.mark, time_ms=progress.time_ms, ledger=progress.ledger)
        if progress.scope_ids:
            self._has_seen_counts = True
        elif self._has_seen_counts and progress.zone is None:
            self._has_seen_counts, self._grace_until = False, monotonic() + GRACE_SECONDS
        return progress

    def explain_delay(self) -> str:
        progress, settings = self.counters.sync_state(), self._settings
        if progress.ledger not in (None, self._ledger):
            return _ANOTHER_LEDGER
        if settings.timezone and progress.zone not in (None, str(settings.zone)):
            return f"Budgets need one `timezone`, and another proxy counts them in {progress.zone}."
        return "The spend so far is still being counted, or some proxy has yet to store its calls."

    def sync(self, settings: Settings, zone: tzinfo, ledger: OpenLedger) -> bool:
        """One round. False if it is not this follower's turn, or not yet."""
        self.configure(settings)
        if not (settings.store or settings.counters_service):
            with self._checked(ledger) as store:
                follow_ledger(store, self.counters, settings.budgets, zone)
            return True
        if not self.is_needed:
            return True
        if self._ledger == _NEVER_REACHED:
            with self._checked(ledger) as store:
                store.hour_versions(0, 0)  # Any question makes the store note its id.
            self.configure(settings)
        own = [budget for budget in settings.budgets if budget.action == "block"]
        # Other proxies' too, as they may have a change of the settings sooner or later than this.
        scopes = {
            scope.id: scope for scope in blocking_scopes(self.counters.register_budgets(own), zone)
        }
        before = self.sync_state()
        is_anothers = before.ledger not in (None, self._ledger)
        if is_anothers and abs(now_ms() - before.time_ms) < _TAKEOVER_MS:
            return False
        if before.zone is None and not self._has_ledger_all_calls(ledger):
            return False
        if not self.counters.acquire_lease():
            return False
        is_in_step = before.zone == str(zone) and before.scope_ids == scopes.keys()
        began = monotonic()
        try:
            if is_in_step and began < self._rests_until:
                return True
            try:
                with self._checked(ledger) as store:
                    return self._follow(store, before, scopes.values(), zone)
            finally:  # After a failure too, as a ledger that hangs keeps each round waiting.
                rest = min((monotonic() - began) * _REST, _LONGEST_REST_SECONDS)
                self._rests_until = monotonic() + rest
        finally:
            if not (self._is_lasting and self._mark):  # Another may reach the ledger better.
                self.counters.release_lease()

    @contextmanager
    def _checked(self, ledger: OpenLedger) -> Iterator[Store]:
        """`serve` keeps the store that it began with, whatever the settings come to say."""
        with ledger() as store:
            if store.is_shared != bool(self._settings.store):
                raise LedgerError("`store` has changed. It takes effect when `serve` restarts.")
            yield store

    def _has_ledger_all_calls(self, ledger: OpenLedger) -> bool:
        """With the holds gone, nothing else knows of the calls that wait in proxies' journals."""
        self.counters.report_backlog(self._name, has_stored_all=False)
        with ledger():
            have_all = self.counters.report_backlog(self._name, has_stored_all=True)
        return have_all and monotonic() >= self._grace_until

    def _follow(
        self, store: Store, before: SyncState, scopes: Collection[BudgetScope], zone: tzinfo
    ) -> bool:
        counters, time_ms = self.counters, now_ms()
        is_own_count = (before.mark, before.zone) == (self._mark, str(zone))
        kept, self._mark = before.scope_ids if is_own_count else frozenset(), ""
        if uncounted := [scope for scope in scopes if scope.id not in before.scope_ids]:
            for call, claims in claims_in_flight(store, uncounted, time_ms):
                hold = Hold(call.held_nanos or 0, 0)
                counters.hold(call.id, call.time_ms, claims, hold, anyway=True)
            if store.spend_changes:  # They would pile up, unread.
                with store.writing():
                    store.spend_changes.stop()
        # The order makes one moment of it: every call that has ended is in the sums, every call
        # that is still held is left out of them, and later ones are cut off by the time.
        held = counters.calls()
        known = have_ended(store, held)
        ended = {call: ms for call, ms in held.items() if ms < time_ms and known.get(call)}
        for call_id in ended:
            del held[call_id]
        spend = self._tally.recount(store, scopes, kept, time_ms, held, ended.values())
        mark, scope_ids = os.urandom(8).hex(), frozenset(scope.id for scope in scopes)
        after = SyncState(mark, str(zone), scope_ids, time_ms, self._ledger)
        if not counters.apply_sync(before, after, kept, spend, [*ended]):
            return False
        self._mark = mark
        if overdue := {call for call, ms in held.items() if ms < time_ms - OVERDUE_MS}:
            counters.write_off(overdue)
            if overdue & known.keys():
                with store.writing():
                    store.add(
                        lost_record(call) for call in store.in_flight(None) if call.id in overdue
                    )
        return True


def have_ended(store: Store, call_ids: Collection[str]) -> dict[str, bool]:
    ids, known = list(call_ids), dict[str, bool]()
    for start in range(0, len(ids), _IDS_AT_ONCE):
        known |= store.have_ended(ids[start : start + _IDS_AT_ONCE])
    return known


def claims_in_flight(
    store: Store, scopes: Sequence[BudgetScope], time_ms: int
) -> Iterator[tuple[Call, list[Claim]]]:
    """The holds as the ledger has them, for when the counters do not."""
    for call in store.in_flight(None):
        claims = [
            claim
            for scope in scopes
            if call.held_nanos and (value := scope.allowance_of(call)) is not None
            for claim in [claim_on(scope, value, call.time_ms)]
            if (claim.expires_ms or time_ms) >= time_ms
        ]
        if claims:
            yield call, claims
