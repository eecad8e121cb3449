"""Decides, before a call is sent, whether the limits that cover it leave room for it."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, tzinfo
from time import monotonic

from msgspec.structs import replace

from tokenbook.budgets import refusals
from tokenbook.budgets.claims import JOB_PREFIX, Claim
from tokenbook.budgets.counters import Counters
from tokenbook.budgets.estimate import FREE, hold_for, listed_name
from tokenbook.budgets.follow import expiry_of, follow_ledger
from tokenbook.budgets.scope import Scope, blocking_scopes
from tokenbook.core.call import Call
from tokenbook.core.errors import Denied, LedgerError, TokenbookError
from tokenbook.core.periods import DAY_MS, now_ms, zone_named
from tokenbook.core.settings import Settings
from tokenbook.core.usage import Ceiling
from tokenbook.ledger.ledger import open_ledger
from tokenbook.pricing.current import CurrentPrices

LOOK_AGAIN_SECONDS = 0.5
# `serve` follows the ledger more often than this. When nothing does, a gate does it itself.
STALE_MS = 1500
# A job's limit is forgotten this long after its last call.
JOB_KEPT_MS = 7 * DAY_MS


class Gate:
    def __init__(self, prices: CurrentPrices, is_tended: bool) -> None:
        """If `is_tended`, another thread calls `catch_up`, and no call waits for the ledger."""
        self._prices, self._is_tended = prices, is_tended
        self._counters = Counters(prices.home)
        self._settings: Settings | None = None
        self._scopes: list[Scope] = []
        self._names_a_model = False
        # The scopes whose spend so far is among the counters.
        self._counted: frozenset[str] = frozenset()
        self._trouble: object = None
        self._look_again_at: float | None = None
        self._looking = threading.Lock()

    def covers(self, start: Call, tier: str | None) -> bool:
        if not self._is_tended and self._settings is not self._prices.book.settings:
            self._take_up(self._prices.book.settings, UTC)  # The zone is learned before it is used.
            self._look_again_at = None
        return bool(self._scopes and self._allowances(start, tier))

    def admit(
        self,
        start: Call,
        ceiling: Ceiling,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Denied | None]:
        """Writes the start record and takes its hold. Returns it, and any reason not to send it.

        `limits` are those of the jobs that the call belongs to, by id. A call that `is_under_way`
        cannot be stopped, and so is held whatever the verdict.
        """
        if not self._is_tended and monotonic() > (self._look_again_at or 0):
            with suppress(LedgerError):  # It matters only if a scope has never been counted.
                self.catch_up()
        claims = self._claims(start, ceiling.tier, limits)
        hold = hold_for(self._prices.book, start, ceiling) if claims else FREE
        if hold and hold.nanos:
            start = replace(start, held_nanos=hold.nanos, asked_model=start.model)
        # First, so that no hold can be left without a row to settle it.
        write(start)
        if hold is None:
            scope = next(iter(claims.values()))
            return start, refusals.for_no_price(start, scope, bool(ceiling.bounds))
        if not hold.nanos:
            return start, None
        if not all(scope is None or scope.id in self._counted for scope in claims.values()):
            return start, refusals.for_failure(self._trouble)
        try:
            short = self._counters.hold(start.id, start.time_ms, [*claims], hold, is_under_way)
        except LedgerError as error:
            return start, refusals.for_failure(error)
        if short is None:
            return start, None
        return start, refusals.for_shortfall(short, hold, claims[short.claim], start.time_ms)

    def settle(self, result: Call) -> None:
        with suppress(LedgerError):  # The hold then stands until the ledger has the result.
            self._counters.settle(result.id, (result.cost_nanos or 0) + result.assumed_nanos)

    def catch_up(self) -> None:
        """Bring the settings' budgets into force, counted. Raises LedgerError if that fails."""
        with self._looking:
            settings, zone = self._prices.book.settings, self._scopes and self._scopes[0].zone
            try:
                zone = self._follow(settings)
            except TokenbookError as error:
                self._trouble = error
                raise LedgerError(str(error)) from error
            finally:
                self._take_up(settings, zone or UTC)
                self._look_again_at = monotonic() + LOOK_AGAIN_SECONDS

    def _follow(self, settings: Settings) -> tzinfo:
        wanted = {scope.id for scope in blocking_scopes(settings.budgets, UTC)}
        if not (wanted or self._counters.are_in_use):
            return UTC
        progress = self._counters.progress()
        self._counted = progress.scope_ids
        is_fresh = 0 <= now_ms() - progress.time_ms < STALE_MS
        # With no zone in the settings, processes that differ in TZ must still share their days.
        zone = zone_named(settings.timezone or (progress.zone if is_fresh else None))
        is_counted = wanted <= progress.scope_ids and str(zone) == progress.zone
        if is_counted and is_fresh and self._look_again_at:
            return zone
        prices, wait_seconds = self._prices, 0.2 if is_counted else 30
        try:
            service = settings.store_service
            with open_ledger(prices.home, zone, prices.reprice, wait_seconds, service) as store:
                follow_ledger(store, self._counters, settings.budgets, zone)
        except LedgerError:
            if not is_counted:
                raise
        # A busy ledger only delays other doors' spend: every held call is among the counters.
        self._counted = frozenset(wanted)
        return zone

    def _take_up(self, settings: Settings, zone: tzinfo) -> None:
        scopes = blocking_scopes(settings.budgets, zone)
        self._names_a_model = any("model" in scope.dimensions for scope in scopes)
        # The lowest limit last: of budgets that count the same calls, it is the one that binds.
        self._scopes = list(
            {s.id: s for s in sorted(scopes, key=lambda s: -s.limit_nanos)}.values()
        )
        self._settings = settings

    def _allowances(self, start: Call, tier: str | None) -> list[tuple[Scope, str]]:
        if self._names_a_model:
            listed = listed_name(self._prices.book, start)
            start = replace(start, model=listed, asked_model=start.model)
        if tier:
            start = replace(start, tier=tier)
        found = []
        for scope in self._scopes:
            if (value := scope.allowance_of(start)) is not None:
                found.append((scope, value))
        return found

    def _claims(
        self, start: Call, tier: str | None, limits: Mapping[str, int]
    ) -> dict[Claim, Scope | None]:
        time_ms = start.time_ms
        claims: dict[Claim, Scope | None] = {}
        for scope, value in self._allowances(start, tier):
            key = scope.key(scope.period_at(time_ms).name, value)
            claims[Claim(key, scope.limit_nanos, expiry_of(scope, time_ms))] = scope
        for job, limit_nanos in limits.items():
            claims[Claim(JOB_PREFIX + job, limit_nanos, time_ms + JOB_KEPT_MS)] = None
        return claims

    def close(self) -> None:
        self._counters.close()
