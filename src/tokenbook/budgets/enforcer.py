"""Admits a call only if the limits that cover it have room."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, tzinfo
from functools import partial
from time import monotonic, sleep

from msgspec.structs import replace

from tokenbook.budgets import rejections
from tokenbook.budgets.call_cost import call_cost, worst_case
from tokenbook.budgets.counters import JOB_PREFIX, Claim, TermsChanged, allowance_value, hold_id
from tokenbook.budgets.granting import HoldTaking, resize_hold
from tokenbook.budgets.hold_size import holds_by_model
from tokenbook.budgets.scope import BudgetScope, blocking_scopes
from tokenbook.budgets.sharing import CallCost
from tokenbook.budgets.stored_input import with_stored_size
from tokenbook.budgets.sync import CounterSync
from tokenbook.budgets.terms import own_claim
from tokenbook.config.settings import Settings, load_zone
from tokenbook.ledger.opening import open_ledger
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError, Rejection, TokenbookError, WouldBlock
from tokenbook.model.holds import ALL_TOKENS, HoldRequest, Verdict
from tokenbook.model.periods import DAY_MS, now_ms
from tokenbook.model.units import TOKENS, USD, Unit
from tokenbook.model.usage import RequestBounds
from tokenbook.pricing.book import CurrentPrices, PriceBook, call_terms
from tokenbook.providers.registry import provider_named
from tokenbook.wire.routes import api_named

REFRESH_SECONDS = 0.5
# `serve` syncs more often than this. If the counters are older, the enforcer syncs them itself.
STALE_MS = 1500
# How long to wait for another process to count a budget.
COUNT_WAIT_SECONDS = 10
# The longest that calls wait for one refresh, however slow the ledger is.
REFRESH_WAIT_SECONDS = 30
# A job's limit is deleted this long after its last call.
JOB_KEPT_MS = 7 * DAY_MS
# The likely output of a model until one of its calls has ended.
_FIRST_OUTPUT_TOKENS = 256
_MAX_MODELS = 1000
# The terms of this many allowances take about 40 MB.
_MAX_KNOWN_TERMS = 200_000
_LOG_EVERY_SECONDS = 60

log = logging.getLogger("tokenbook")


def listed_model_name(book: PriceBook, start: Call) -> str | None:
    """The model behind an alias or a deployment, as its responses are likely to name it."""
    matches = start.model and book.matches(call_terms(start, None, None), start.model)
    return matches[0].model if matches else start.model


class _Refresh(threading.Thread):
    """A refresh has a thread of its own, so that the calls which wait for it can give up."""

    _error: Exception | None = None

    def __init__(self, refresh: Callable[[], None]) -> None:
        super().__init__(name="tokenbook-budgets", daemon=True)
        self._refresh, self._give_up_at = refresh, monotonic() + REFRESH_WAIT_SECONDS
        try:
            self.start()
        except RuntimeError:  # The program is exiting.
            self.run()

    def run(self) -> None:
        try:
            self._refresh()
        except Exception as error:
            self._error = error

    def wait(self) -> bool:
        """Return whether it has ended in time, or raise its error."""
        if self.is_alive():
            self.join(max(self._give_up_at - monotonic(), 0))
        if self._error:
            raise self._error
        return not self.is_alive()


class BudgetEnforcer:
    """Enforces the blocking budgets in the settings, and the limits of jobs."""

    def __init__(self, prices: CurrentPrices, has_background_sync: bool) -> None:
        """With a background sync, another thread calls `refresh`, and calls never wait for it."""
        self._prices, self._has_background_sync = prices, has_background_sync
        self._counter_sync = CounterSync(prices.home, has_background_sync)
        # The settings in force, their scopes, and those whose spend the counters do not have.
        self._settings: Settings | None = None
        self._scopes: list[BudgetScope] = []
        self._uncounted: set[str] = set()
        # The newest settings and scopes, so that a call outside every budget never waits to sync.
        self._latest: tuple[Settings | None, list[BudgetScope]] = None, []
        # The scopes and the zone that the counters are known to have.
        self._counted: frozenset[str] = frozenset()
        self._zone: tzinfo = UTC
        self._sync_error: object = None
        self._log_at = 0.0
        self._refresh_at: float | None = None
        self._refresh_lock = threading.RLock()
        self._refreshing: _Refresh | None = None
        self._recent_outputs = defaultdict[str | None, deque[int]](partial(deque, maxlen=50))
        # Own terms as they were last seen. Each hold checks them, so they may be out of date.
        self._known_terms: dict[str, str] = {}

    def covers(self, start: Call, tier: str | None, unknown: Collection[str] = ()) -> bool:
        settings = self._prices.book.settings
        if not self._has_background_sync and self._latest[0] is not settings:
            self._latest = settings, blocking_scopes(settings.budgets, UTC)
        scopes = self._scopes if self._has_background_sync else self._latest[1]
        if unknown:
            return any(scope.may_cover(replace(start, tier=tier), unknown) for scope in scopes)
        for scope in scopes:
            if scope.covers_all:
                return True
        return bool(scopes and self._allowances(scopes, start, tier, None))

    def admit(
        self, request: HoldRequest, write: Callable[[Call], None], may_block: bool
    ) -> Verdict:
        """See `Limits`, which this implements."""
        if not self._has_background_sync and self._needs_refresh():
            if not may_block:
                raise WouldBlock
            self._wait_for_refresh()
        while True:
            try:
                return self._admit(request, write, may_block)
            except TermsChanged as changed:
                self._learn(changed.key, changed.terms)

    def _learn(self, key: str, terms: str) -> None:
        if len(self._known_terms) >= _MAX_KNOWN_TERMS:
            self._known_terms.clear()
        self._known_terms[key] = terms

    def _admit(
        self, request: HoldRequest, write: Callable[[Call], None], may_block: bool
    ) -> Verdict:
        start, claims = request.start, self._claims(request)
        if claims and request.bounds.stored:
            request = self._with_stored_size(request, may_block)
        worst: dict[Unit, int] = {}
        rejection = None
        for claim, scope in claims.items():
            if claim.unit not in worst:
                if (hold := worst_case(self._prices.book, request, claim.unit)) is None:
                    write(start)
                    return Verdict(start, self._cannot_size(request, scope, claim))
                worst[claim.unit] = hold.nanos
        if worst.get(USD) == 0:  # A free call passes every limit in dollars.
            del worst[USD]
            claims = {claim: scope for claim, scope in claims.items() if claim.unit != USD}
        if self._uncounted and any(s and s.id in self._uncounted for s in claims.values()):
            rejection = self._cannot_check(self._sync_error)
        elif claims:
            find_cost = partial(self._cost, request)
            taking = HoldTaking(request, claims, self._learn, find_cost, write, may_block)
            try:
                return taking.take(self._counter_sync.counters, worst)
            except TokenbookError as error:
                if taking.is_writing:  # The journal failed, and not the counters.
                    raise
                rejection = self._cannot_check(error)
        write(start)
        return Verdict(start, rejection)

    def _cannot_check(self, cause: object) -> Rejection:
        if monotonic() >= self._log_at:
            self._log_at = monotonic() + _LOG_EVERY_SECONDS
            log.error("tokenbook: Calls under a limit are being rejected with 503. %s", cause)
        return rejections.for_failure(cause)

    def _cannot_size(
        self, request: HoldRequest, scope: BudgetScope | None, claim: Claim
    ) -> Rejection:
        start, bounds, value = request.start, request.bounds, allowance_value(claim.key)
        if claim.unit == USD:
            holds = holds_by_model(self._prices.book, start, bounds)
            start = replace(start, model=next(m for m, hold in holds.items() if hold is None))
        return rejections.for_no_price(self._prices.book, start, scope, value, bool(bounds.bounds))

    def resize(self, request: HoldRequest, tokens: int, write: Callable[[Call], None]) -> int:
        """Raises LedgerError if the counters cannot be reached."""
        start = request.start
        held: dict[Unit, int | None] = {USD: start.held_nanos, TOKENS: start.token_hold}
        resized = (self._resize(request, unit, tokens, write) for unit in held if held[unit])
        return min(resized, default=ALL_TOKENS)

    def _resize(
        self, request: HoldRequest, unit: Unit, tokens: int, write: Callable[[Call], None]
    ) -> int:
        while claims := [claim for claim in self._claims(request) if claim.unit == unit]:
            counters = self._counter_sync.counters
            cost = self._cost(self._with_stored_size(request, may_block=True), unit)
            try:
                return resize_hold(counters, request, claims, cost, tokens, write)
            except TermsChanged as changed:
                self._learn(changed.key, changed.terms)
        return ALL_TOKENS

    def _with_stored_size(self, request: HoldRequest, may_block: bool) -> HoldRequest:
        """This is asked again while a call waits, since a call that ends may show the size."""
        if may_block:
            bounds = with_stored_size(self._prices, request.start, request.bounds)
            return replace(request, bounds=bounds)
        if request.is_under_way:  # It is better held at a guess than not at all.
            return request
        raise WouldBlock

    def _claims(self, request: HoldRequest) -> dict[Claim, BudgetScope | None]:
        """Each claim has its budget, or None if it is on a job's limit."""
        start = request.start
        claims: dict[Claim, BudgetScope | None] = {}
        bounds = request.bounds
        for covering, value in self._allowances(self._scopes, start, bounds.tier, bounds):
            if value:
                terms = self._known_terms.get(covering.own_key(value), "")
                claims[own_claim(covering, value, start.time_ms, terms)] = covering
            else:
                claims[covering.claim(value, start.time_ms)] = covering
        for job, limit_nanos in request.job_limits.items():
            claims[Claim(JOB_PREFIX + job, limit_nanos, start.time_ms + JOB_KEPT_MS)] = None
        return claims

    def _cost(self, request: HoldRequest, unit: Unit) -> CallCost:
        recent = self._recent_outputs.get(request.start.model) or ()
        likely_tokens = max(recent, default=_FIRST_OUTPUT_TOKENS)
        return call_cost(self._prices.book, request, unit, likely_tokens, len(recent))

    def settle(self, *results: Call) -> None:
        costs = {}
        for result in results:
            if result.held_nanos or not result.token_hold:
                costs[result.id] = (result.cost_nanos or 0) + result.assumed_nanos
            if result.token_hold:
                costs[hold_id(result.id, TOKENS)] = result.known_tokens + result.assumed_tokens
            if result.output_tokens and len(self._recent_outputs) < _MAX_MODELS:
                self._recent_outputs[result.asked_model].append(result.output_tokens)
        with suppress(TokenbookError):  # The holds then remain until the ledger has the results.
            self._counter_sync.counters.settle(costs)

    def _needs_refresh(self) -> bool:
        is_edited = self._settings is not self._prices.book.settings
        return is_edited or monotonic() > (self._refresh_at or 0)

    def _wait_for_refresh(self) -> None:
        """If the ledger is slow, go on without it. Only a budget that is uncounted then rejects."""
        running = self._refreshing
        if not (running and running.is_alive()):
            running = self._refreshing = _Refresh(self._refresh_if_due)
        if not running.wait():
            self._sync_error = "The spend so far is still being read from the ledger."
            self._put_in_force(self._prices.book.settings)
        elif self._settings is not self._prices.book.settings:  # They were edited meanwhile.
            self._wait_for_refresh()

    def _refresh_if_due(self) -> None:
        with self._refresh_lock, suppress(LedgerError):
            if self._needs_refresh():  # Unless another thread has just done it.
                self.refresh()

    def refresh(self) -> None:
        """Put the current budgets in force, with their spend counted. Raises LedgerError."""
        with self._refresh_lock:
            settings = self._prices.book.settings
            try:
                give_up_at = monotonic() + COUNT_WAIT_SECONDS
                while not self._sync(settings):
                    if monotonic() > give_up_at:
                        raise LedgerError(self._counter_sync.explain_delay())
                    sleep(0.1)
            except TokenbookError as error:
                self._sync_error = error
                raise LedgerError(str(error)) from error
            finally:
                self._put_in_force(settings)

    def _put_in_force(self, settings: Settings) -> None:
        scopes = blocking_scopes(settings.budgets, self._zone)
        # Among budgets that count the same calls, only the lowest limit matters.
        binding = {s.id: s for s in sorted(scopes, key=lambda s: -s.limit_nanos)}
        self._uncounted = binding.keys() - self._counted
        self._scopes = [*binding.values()]
        self._settings, self._refresh_at = settings, monotonic() + REFRESH_SECONDS

    def _sync(self, settings: Settings) -> bool:
        """Returns False while a budget is waiting for another process to count it."""
        counter_sync, blocking = self._counter_sync, settings.blocking_budgets
        wanted = {scope.id for scope in blocking_scopes(blocking, UTC)}
        counter_sync.configure(settings)
        if not counter_sync.is_needed:
            return True
        state = counter_sync.sync_state()
        counter_sync.counters.register_budgets(blocking)
        is_fresh = 0 <= now_ms() - state.time_ms < STALE_MS
        # With no zone in the settings, processes that differ in TZ must still share their days.
        uses_counters_zone = is_fresh or settings.counters
        zone = load_zone(settings.timezone or (state.zone if uses_counters_zone else None))
        is_same_zone = str(zone) == state.zone
        self._counted, self._zone = state.scope_ids if is_same_zone else frozenset(), zone
        is_counted = is_same_zone and wanted <= state.scope_ids
        if is_counted and is_fresh and self._refresh_at:
            return True
        prices, wait_seconds = self._prices, 0.2 if is_counted else 30
        ledger = partial(
            open_ledger, prices.home, zone, prices.reprice, wait_seconds, settings.store_service
        )
        try:
            if not counter_sync.sync(settings, zone, ledger):
                return is_counted or not wanted
        except LedgerError:
            # A busy ledger only delays spend that was never held, such as imports.
            if not is_counted:
                if counter_sync.sync_state().scope_ids == state.scope_ids:
                    raise
                return False  # Another process has counted meanwhile.
        self._counted = frozenset(wanted)
        return True

    def _allowances(
        self,
        scopes: Collection[BudgetScope],
        start: Call,
        tier: str | None,
        bounds: RequestBounds | None,
    ) -> list[tuple[BudgetScope, str]]:
        if tier:
            start = replace(start, tier=tier)
        allowances = []
        for scope in scopes:
            if "model" not in scope.dimensions:
                value = scope.allowance_of(start)
            else:
                models = bounds.models(start.model) if bounds else [start.model]
                values = (self._allowance_for_model(scope, start, model) for model in models)
                value = next((each for each in values if each is not None), None)
            if value is not None:
                allowances.append((scope, value))
        return allowances

    def _allowance_for_model(
        self, scope: BudgetScope, start: Call, model: str | None
    ) -> str | None:
        call = replace(start, model=model, asked_model=model)
        is_unread = model is None and api_named(start.api).generates_text
        is_any_model = is_unread or provider_named(start.provider).routes(model)
        listed = listed_model_name(self._prices.book, call)
        return scope.allowance_of(replace(call, model=listed), is_any_model)

    def close(self) -> None:
        self._counter_sync.close()
