"""Decides, before a call is sent, whether the limits that cover it leave room for it."""

import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, tzinfo
from functools import partial
from time import monotonic, sleep

from msgspec.structs import replace

from tokenbook.budgets import rejections
from tokenbook.budgets.claims import JOB_PREFIX, Claim, Hold
from tokenbook.budgets.follow import claim_on
from tokenbook.budgets.scope import BudgetScope, blocking_scopes
from tokenbook.budgets.sync import CounterSync
from tokenbook.config.settings import Settings
from tokenbook.ledger.opening import open_ledger
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError, Rejection, TokenbookError
from tokenbook.model.periods import DAY_MS, load_zone, now_ms
from tokenbook.model.usage import RequestBounds
from tokenbook.pricing.book import MAX_LINE_NANOS, PriceBook, PricingInput, call_terms
from tokenbook.pricing.current import CurrentPrices
from tokenbook.pricing.tariff import find_rate

FREE = Hold(0, 0)


def estimate_hold(book: PriceBook, start: Call, ceiling: RequestBounds) -> Hold | None:
    """None if the call cannot be priced."""
    terms = call_terms(start, ceiling.tier, ceiling.region or start.region)
    bill = PricingInput((), "final", start.model, start.time_ms, terms, start.key)
    if book.is_free(start.model, bill):
        return FREE
    own = book.tariffs(start.model, bill)
    most = bounded = 0
    has_rates = False
    for bound in ceiling.bounds:
        tariffs = book.tariffs(bound.model, bill) if bound.model else own
        dearest = -1
        for kind in bound.kinds:
            if rate := find_rate(tariffs, kind, bound.context_tokens):
                dearest = max(dearest, -(-bound.quantity * rate.numerator // rate.denominator))
        if dearest >= 0:
            has_rates = True
            most += dearest
            bounded += 0 if bound.is_guess else dearest
        elif bound.is_essential:
            return None
    return Hold(min(most, MAX_LINE_NANOS), min(bounded, MAX_LINE_NANOS)) if has_rates else None


def listed_model_name(book: PriceBook, start: Call) -> str | None:
    """The model that an alias or a deployment stands for, as its replies are likely to name it."""
    offers = start.model and book.offers(call_terms(start, None, None), start.model)
    return offers[0].model if offers else start.model


LOOK_AGAIN_SECONDS = 0.5
# `serve` follows the ledger more often than this. When nothing does, a gate does it itself.
STALE_MS = 1500
# How long a gate waits for another process to count a budget.
COUNT_WAIT_SECONDS = 10
# A job's limit is forgotten this long after its last call.
JOB_KEPT_MS = 7 * DAY_MS


class BudgetEnforcer:
    def __init__(self, prices: CurrentPrices, is_tended: bool) -> None:
        """If `is_tended`, another thread calls `catch_up`, and no call waits for the ledger."""
        self._prices, self._is_tended = prices, is_tended
        self._follower = CounterSync(prices.home, is_tended)
        # The settings in force, and their scopes with whether the counters have each one's spend.
        self._settings: Settings | None = None
        self._scopes: dict[BudgetScope, bool] = {}
        # Newer ones, so that a call which no budget covers never waits for the ledger.
        self._latest: tuple[Settings | None, list[BudgetScope]] = None, []
        # The scopes and the zone that the counters are known to have.
        self._counted: frozenset[str] = frozenset()
        self._zone: tzinfo = UTC
        self._trouble: object = None
        self._look_again_at: float | None = None
        self._looking = threading.RLock()

    def covers(self, start: Call, tier: str | None) -> bool:
        if not self._is_tended and self._latest[0] is not (settings := self._prices.book.settings):
            self._latest = settings, blocking_scopes(settings.budgets, UTC)
        scopes = self._scopes if self._is_tended else self._latest[1]
        return bool(scopes and self._allowances(scopes, start, tier))

    def admit(
        self,
        start: Call,
        ceiling: RequestBounds,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Rejection | None]:
        """Writes the start record and takes its hold. Returns it, and any reason not to send it.

        `limits` are those of the jobs that the call belongs to, by id. A call that `is_under_way`
        cannot be stopped, and so is held whatever the verdict.
        """
        if not self._is_tended and self._is_behind():
            # A failure matters only if a scope has never been counted.
            with self._looking, suppress(LedgerError):
                if self._is_behind():  # Unless another thread has just done it.
                    self.refresh()
        scopes = self._scopes
        claims = self._claims(scopes, start, ceiling.tier, limits)
        hold = estimate_hold(self._prices.book, start, ceiling) if claims else FREE
        if hold and hold.nanos:
            start = replace(start, held_nanos=hold.nanos, asked_model=start.model)
        # First, so that no hold can be left without a row to settle it.
        write(start)
        if hold is None:
            scope = next(iter(claims.values()))
            return start, rejections.for_no_price(start, scope, bool(ceiling.bounds))
        if not hold.nanos:
            return start, None
        if not all(scope is None or scopes[scope] for scope in claims.values()):
            return start, rejections.for_failure(self._trouble)
        try:
            counters = self._follower.counters
            short = counters.hold(start.id, start.time_ms, [*claims], hold, is_under_way)
        except TokenbookError as error:
            return start, rejections.for_failure(error)
        if short is None:
            return start, None
        return start, rejections.for_shortfall(short, hold, claims[short.claim], start.time_ms)

    def settle(self, result: Call) -> None:
        nanos = (result.cost_nanos or 0) + result.assumed_nanos
        with suppress(TokenbookError):  # The hold then stands until the ledger has the result.
            self._follower.counters.settle(result.id, nanos)

    def _is_behind(self) -> bool:
        is_edited = self._settings is not self._prices.book.settings
        return is_edited or monotonic() > (self._look_again_at or 0)

    def refresh(self) -> None:
        """Bring the settings' budgets into force, counted. Raises LedgerError if that fails."""
        with self._looking:
            settings = self._prices.book.settings
            try:
                give_up_at = monotonic() + COUNT_WAIT_SECONDS
                while not self._follow(settings):
                    if monotonic() > give_up_at:
                        raise LedgerError(self._follower.explain_delay())
                    sleep(0.1)
            except TokenbookError as error:
                self._trouble = error
                raise LedgerError(str(error)) from error
            finally:
                scopes = blocking_scopes(settings.budgets, self._zone)
                # Of budgets that count the same calls, the one with the lowest limit binds.
                binding = {s.id: s for s in sorted(scopes, key=lambda s: -s.limit_nanos)}
                self._scopes = {scope: id_ in self._counted for id_, scope in binding.items()}
                self._settings, self._look_again_at = settings, monotonic() + LOOK_AGAIN_SECONDS

    def _follow(self, settings: Settings) -> bool:
        """False while some budget waits for another process to count it."""
        follower, blocking = self._follower, [b for b in settings.budgets if b.action == "block"]
        wanted = {scope.id for scope in blocking_scopes(blocking, UTC)}
        follower.configure(settings)
        if not follower.is_needed:
            return True
        progress = follower.sync_state()
        follower.counters.register_budgets(blocking)
        is_fresh = 0 <= now_ms() - progress.time_ms < STALE_MS
        # With no zone in the settings, processes that differ in TZ must still share their days.
        is_agreed = is_fresh or settings.counters
        zone = load_zone(settings.timezone or (progress.zone if is_agreed else None))
        is_same_zone = str(zone) == progress.zone
        self._counted, self._zone = progress.scope_ids if is_same_zone else frozenset(), zone
        is_counted = is_same_zone and wanted <= progress.scope_ids
        if is_counted and is_fresh and self._look_again_at:
            return True
        prices, wait_seconds = self._prices, 0.2 if is_counted else 30
        ledger = partial(
            open_ledger, prices.home, zone, prices.reprice, wait_seconds, settings.store_service
        )
        try:
            if not follower.sync(settings, zone, ledger):
                return is_counted or not wanted
        except LedgerError:
            # A busy ledger only delays other doors' spend: every held call is among the counters.
            if not is_counted:
                if follower.sync_state().scope_ids == progress.scope_ids:
                    raise
                return False  # Another process has counted meanwhile.
        self._counted = frozenset(wanted)
        return True

    def _allowances(
        self, scopes: Collection[BudgetScope], start: Call, tier: str | None
    ) -> list[tuple[BudgetScope, str]]:
        if any("model" in scope.dimensions for scope in scopes):
            listed = listed_model_name(self._prices.book, start)
            start = replace(start, model=listed, asked_model=start.model)
        if tier:
            start = replace(start, tier=tier)
        found = []
        for scope in scopes:
            if (value := scope.allowance_of(start)) is not None:
                found.append((scope, value))
        return found

    def _claims(
        self,
        scopes: Collection[BudgetScope],
        start: Call,
        tier: str | None,
        limits: Mapping[str, int],
    ) -> dict[Claim, BudgetScope | None]:
        time_ms = start.time_ms
        claims: dict[Claim, BudgetScope | None] = {}
        for scope, value in self._allowances(scopes, start, tier):
            claims[claim_on(scope, value, time_ms)] = scope
        for job, limit_nanos in limits.items():
            claims[Claim(JOB_PREFIX + job, limit_nanos, time_ms + JOB_KEPT_MS)] = None
        return claims

    def close(self) -> None:
        self._follower.close()
