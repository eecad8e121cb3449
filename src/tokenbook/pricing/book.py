"""Prices a call's usage, and reloads the prices when a home folder's files change."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path
from sys import maxsize
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from tokenbook.config.loading import SettingsWatcher, last_good_settings, load_settings
from tokenbook.config.settings import Account, Settings
from tokenbook.model.call import BILLED, DEFAULT_ACCOUNT, SUBSCRIPTION, Call, Charge, NoChargeReason
from tokenbook.model.errors import SettingsError
from tokenbook.model.money import MAX_LINE_NANOS, divide_half_even, usd
from tokenbook.model.periods import DAY_MS, day_start_ms
from tokenbook.model.usage import (
    SETTLED,
    CostStatus,
    UsageBound,
    UsageItem,
    UsageStatus,
    is_token_kind,
)
from tokenbook.pricing.cards import PriceMatch, RateCard
from tokenbook.pricing.catalog import Catalog
from tokenbook.pricing.lookup import PriceLookup
from tokenbook.pricing.tariff import PricingTerms, Rate, Tariff, build_tariff, find_rate
from tokenbook.providers.registry import (
    FEATURED_PROVIDERS,
    FEATURED_TABLES,
    PROVIDERS,
    provider_named,
)

if TYPE_CHECKING:  # Most commands start without loading the wire package.
    from tokenbook.wire.spec import ApiSpec


STATED = "stated"
UNDATED = "the call has no time, and is priced at the rates of the day it was recorded"


class Cost(msgspec.Struct, frozen=True, gc=False):
    """The result of pricing a call. Its fields have the same names as those of `Call`."""

    cost_nanos: int | None
    cost_status: CostStatus
    cost_note: str | None = None
    charges: tuple[Charge, ...] = ()
    billing: str = BILLED
    list_nanos: int | None = None
    list_status: CostStatus | None = None


NO_COST = Cost(0, "priced")
UNKNOWN_COST = Cost(None, "unknown")


class PricingInput(msgspec.Struct, frozen=True, gc=False):
    """Everything that pricing needs to know about a call."""

    items: Sequence[UsageItem]
    usage_status: UsageStatus
    model: str | None
    time_ms: int
    terms: PricingTerms
    key: str | None = None
    stated_nanos: int | None = None
    assumption: str | None = None
    is_undated: bool = False
    is_subscription: bool = False


# A matching rate card, with the tariffs built from it so far, by terms and discount.
CachedMatch = tuple[PriceMatch, dict[tuple[PricingTerms, Decimal | None], Tariff]]


class _Period(msgspec.Struct, frozen=True):
    """The tariffs that one model was last priced with, and how long they stay the same."""

    since_ms: int = 0
    until_ms: int = 0
    tariffs: list[Tariff] = []
    needs_note: bool = True
    # The rates found so far that need no note. They are for a prompt of up to `usual_tokens`.
    usual_tokens: int = -1
    usual_rates: dict[str, Rate] = {}
    # For such a prompt too, the highest rate of each set of kinds that has been asked for.
    highest_rates: dict[tuple[str, ...], Rate | None] = {}


_NO_PERIOD = _Period()
_MAX_PERIODS, _MAX_KINDS = 4096, 64


class PriceBook:
    """Prices calls under one version of the settings and the list prices."""

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self.settings, self.catalog = settings, catalog
        self.lookup = PriceLookup(settings, catalog)
        self._local_providers = {p.name for p in PROVIDERS.values() if p.prices.local_models}
        self._regions = {(a.provider.name, a.name): a.settings.region for a in settings.accounts()}
        self._accounts_at: dict[str, list[Account]] = {}
        for account in settings.accounts():
            if account.settings.base_url and (host := urlsplit(account.base_url or "").hostname):
                self._accounts_at.setdefault(host, []).append(account)
        self._matches = lru_cache(maxsize=2048)(self._find_matches)
        self._periods: dict[tuple[str | None, PricingTerms, str | None], _Period] = {}
        self._discounted_keys = {deal.key for deal in settings.discounts}

    def __reduce__(self) -> tuple[object, ...]:
        """Another process gets the same prices, without the caches."""
        return PriceBook, (self.settings, self.catalog)

    def _find_matches(
        self, provider: str, account: str, api: str | None, model: str, region: str | None
    ) -> list[CachedMatch]:
        matches = self.lookup.matches(provider, account, api, model, region)
        return [(match, {}) for match in matches]

    def cost(self, inputs: PricingInput) -> Cost:
        if inputs.usage_status in ("final", "partial"):
            cost = self._list_cost(inputs)
        else:
            cost = NO_COST if inputs.usage_status in ("none", SETTLED) else UNKNOWN_COST
        if inputs.is_subscription:
            # The charges keep their rates, which explain the list value.
            lines = tuple([replace(line, cost_nanos=0) for line in cost.charges])
            list_value = cost.cost_nanos, cost.cost_status
            return Cost(0, "priced", cost.cost_note, lines, SUBSCRIPTION, *list_value)
        if self.settings.free or inputs.terms.provider in self._local_providers:
            cost = self._with_free_models(cost, inputs)
            if cost.billing == "free":
                return cost
        stated = inputs.stated_nanos
        return cost if stated is None else _with_stated_cost(cost, inputs, stated)

    def reprice(self, call: Call) -> Call:
        """Return the call with its charges priced again, at the rates in effect at its time."""
        call = replace(call, **msgspec.structs.asdict(self.current_cost(call)))
        return self.with_likely_cost(call) if call.likely_basis else call

    def current_cost(self, call: Call) -> Cost:
        """Return what `reprice` would make a call's cost, apart from its likely cost."""
        api, url_model = _api_named(call.api), None
        if api.model_is_in_url:  # The URL's model is stored nowhere else.
            url_model = next((c.model for c in call.charges if c.kind != STATED), call.model)
        return self.cost(self._inputs_of(call, priced_model(api, url_model, call.model)))

    def _inputs_of(self, call: Call, model: str | None) -> PricingInput:
        # The account's region may have been configured after the call was recorded.
        region = call.region or self._regions.get((call.provider, call.account or DEFAULT_ACCOUNT))
        inputs = PricingInput(
            [
                UsageItem(c.kind, c.quantity, c.context_tokens, c.model)
                for c in call.charges
                if c.kind != STATED
            ],
            call.usage_status,
            model,
            call.price_time_ms or call.time_ms,
            call_terms(call, call.tier, region),
            call.key,
            call.stated_nanos,
            call.assumption,
            call.price_time_ms is None,
            call.billing == SUBSCRIPTION,
        )
        is_configured = call.provider in self._accounts_at
        return self._at_configured_host(inputs, call.host_url) if is_configured else inputs

    def _at_configured_host(self, inputs: PricingInput, host_url: str | None) -> PricingInput:
        """Price a call that has only a host's name as the account that is now at that host."""
        host, model = inputs.terms.provider, inputs.model
        if self.tariffs(model, inputs) or self.is_free(model, inputs):
            return inputs
        priced: dict[str, tuple[Account, PricingInput]] = {}
        for account in self._accounts_at[host]:
            name, region = account.provider.name, inputs.terms.region or account.settings.region
            terms = replace(inputs.terms, provider=name, account=account.name, region=region)
            if self.tariffs(model, there := replace(inputs, terms=terms)):
                priced.setdefault(name, (account, there))
        if len(priced) != 1:
            return inputs
        ((account, there),) = priced.values()
        url = urlsplit(account.base_url or "")
        is_other_port = url.port and host_url != f"{url.scheme}://{url.netloc}"
        if is_other_port or url.path not in ("", "/v1"):  # The row has no path to compare with.
            assumed = f"the call to {host} is priced as one to [providers.{account.path_name}]"
            return replace(there, assumption=inputs.assumption or assumed)
        return there

    def with_likely_cost(self, call: Call) -> Call:
        """Price the likely usage of a call whose known usage has been priced."""
        nanos = None
        items = call.likely_basis.items if call.likely_basis else ()
        if items and call.cost_status in ("partial", "unknown"):
            inputs = self._inputs_of(call, items[0].model)
            cost = self.cost(replace(inputs, items=items, usage_status="final", stated_nanos=None))
            # A fee may lack a rate, but an estimate that leaves out tokens would mislead.
            lacks = any(line.rate is None and is_token_kind(line.kind) for line in cost.charges)
            if cost.cost_nanos is not None and not lacks:
                nanos = max(cost.cost_nanos, call.cost_nanos or 0)
        return replace(call, likely_nanos=nanos)

    def tariffs(self, model: str | None, inputs: PricingInput) -> list[Tariff]:
        """Return the user's tariff and then the listed one, if each covers the call's time."""
        return self._period(model, inputs).tariffs

    def highest_rate(
        self, model: str | None, bound: UsageBound, inputs: PricingInput
    ) -> Rate | None:
        """Return the rate of the most expensive kind that this usage may be billed as."""
        period, kinds = self._period(model, inputs), bound.kinds
        is_usual = bound.context_tokens <= period.usual_tokens
        if is_usual and kinds in period.highest_rates:
            return period.highest_rates[kinds]
        rates = filter(None, (find_rate(period.tariffs, k, bound.context_tokens) for k in kinds))
        rate = max(rates, key=lambda r: Fraction(r.numerator, r.denominator), default=None)
        if is_usual and len(period.highest_rates) < _MAX_KINDS:
            period.highest_rates[kinds] = rate
        return rate

    def _period(self, model: str | None, inputs: PricingInput) -> _Period:
        offer = model, inputs.terms, inputs.key if inputs.key in self._discounted_keys else None
        period = self._periods.get(offer, _NO_PERIOD)
        if model and not period.since_ms <= inputs.time_ms < period.until_ms:
            if len(self._periods) >= _MAX_PERIODS:
                self._periods.clear()
            period = self._periods[offer] = self._find_period(model, inputs)
        return period

    def _find_period(self, model: str, inputs: PricingInput) -> _Period:
        terms, time_ms = inputs.terms, inputs.time_ms
        matches = self._matches(terms.provider, terms.account, terms.api, model, terms.region)
        edges = [edge for match, _ in matches for edge in match.card.edges(time_ms)]
        for deal in self.settings.discounts:
            edges += [day_start_ms(deal.since)] if deal.since else []
            edges += [day_start_ms(deal.until) + DAY_MS] if deal.until else []
        since_ms = max([edge for edge in edges if edge <= time_ms], default=-maxsize)
        until_ms = min([edge for edge in edges if edge > time_ms], default=maxsize)
        tariffs = self._find_tariffs(matches, model, inputs)
        needs_note = not tariffs or tariffs[0].has_hidden_fee
        thresholds = [above for tariff in tariffs for above, _ in tariff.bands if above]
        return _Period(since_ms, until_ms, tariffs, needs_note, min(thresholds, default=maxsize))

    def _find_tariffs(
        self, matches: list[CachedMatch], model: str, inputs: PricingInput
    ) -> list[Tariff]:
        terms = inputs.terms
        tariffs: list[Tariff] = []
        for match, built in matches:
            card = match.card
            if (tariffs and card.configured) or not card.covers(inputs.time_ms):
                continue
            # A price from the settings is already what the user pays, so no discount applies.
            discounted = self.settings.discounts and not card.configured
            key = terms, self._discount(model, inputs) if discounted else None
            tariffs.append(built.get(key) or built.setdefault(key, build_tariff(match, *key)))
            if not card.configured:
                break
        return tariffs

    def matches(self, terms: PricingTerms, model: str) -> list[PriceMatch]:
        found = self._matches(terms.provider, terms.account, terms.api, model, terms.region)
        return [match for match, _ in found]

    def band_thresholds(self, provider: str, account: str, api: str, model: str) -> set[int]:
        """Return every prompt size at which the model's rates have ever changed."""
        matches = self.lookup.matches(provider, account, api, model)
        return {band.above for match in matches for band in match.card.bands}

    def cards(self, call: Call, model: str | None) -> list[RateCard]:
        """Return every card that may price a model in this call, whatever dates it covers."""
        matches = self.matches(self._inputs_of(call, model).terms, model or "")
        return [card for match in matches for card in (match.card, match.second) if card]

    def _discount(self, model: str | None, inputs: PricingInput) -> Decimal | None:
        terms = inputs.terms
        for deal in self.settings.discounts:
            if deal.covers(terms.provider, terms.account, model, inputs.key, inputs.time_ms):
                return deal.percent
        return None

    def is_free(self, model: str | None, inputs: PricingInput) -> bool:
        terms = inputs.terms
        for deal in self.settings.free:
            if deal.covers(terms.provider, terms.account, model, inputs.key, inputs.time_ms):
                return True
        pattern = provider_named(terms.provider).prices.local_models
        runs_locally = bool(pattern and re.match(pattern, model or ""))
        return runs_locally and not self.tariffs(model, inputs)

    def _with_free_models(self, listed: Cost, inputs: PricingInput) -> Cost:
        """Remove the cost of free models. A call may use several, of which only some are free."""
        free = [item for item in inputs.items if self.is_free(item.model or inputs.model, inputs)]
        if len(free) == len(inputs.items) and self.is_free(inputs.model, inputs):
            lines = _at_no_charge(listed.charges, "free")
            return Cost(0, "priced", None, lines, "free", listed.cost_nanos)
        if not (free and listed.charges):
            return listed
        paid = self._list_cost(replace(inputs, items=[i for i in inputs.items if i not in free]))
        lines = _at_no_charge(self._list_cost(replace(inputs, items=free)).charges, "free")
        return replace(paid, charges=lines + paid.charges)

    def _no_price(self, model: str | None, inputs: PricingInput) -> str:
        if not model:
            return "the model is not known"
        if self.matches(inputs.terms, model):
            return f"no price for {model} on that day"
        provider = inputs.terms.provider
        unknown = "" if provider in PROVIDERS else ", which is not a known provider"
        return f"no price for {model} at {provider}{unknown}"

    def _list_cost(self, inputs: PricingInput) -> Cost:
        model = inputs.model
        period = self._period(model, inputs)
        charges = []
        total = 0
        unusual: list[tuple[Charge, Rate | None]] = []  # The lines that may need a note.
        for item in inputs.items:
            name, kind, context = item.model or model, item.kind, item.context_tokens
            is_usual = name == model and context <= period.usual_tokens
            usual = period.usual_rates.get(kind) if is_usual else None
            if rate := usual or self._rate(period if is_usual else None, name, item, inputs):
                nanos = item.quantity * rate.numerator
                if rate.denominator != 1:
                    nanos = divide_half_even(nanos, rate.denominator)
            if rate is None or nanos > MAX_LINE_NANOS:
                line = Charge(name, kind, item.quantity, context, None, None, None)
                usual = rate = None
            else:
                line = Charge(name, kind, item.quantity, context, rate.usd, rate.source, nanos)
                total += nanos
            charges.append(line)
            if usual is None:
                unusual.append((line, rate))
        has_doubt = unusual or inputs.assumption or inputs.is_undated or period.needs_note
        if has_doubt or inputs.usage_status != "final":
            return self._with_notes(total, charges, unusual, inputs)
        return Cost(total, "priced", None, tuple(charges))

    def _rate(
        self, keep_in: _Period | None, model: str | None, item: UsageItem, inputs: PricingInput
    ) -> Rate | None:
        tariffs = self.tariffs(model, inputs)
        rate = find_rate(tariffs, item.kind, item.context_tokens)
        if keep_in and rate and not (rate.assumption or rate.disagreement):
            keep_in.usual_rates[item.kind] = rate
        return rate or _unbilled_token_rate(tariffs, item.kind, inputs)

    def _with_notes(
        self,
        total: int,
        charges: list[Charge],
        unusual: Iterable[tuple[Charge, Rate | None]],
        inputs: PricingInput,
    ) -> Cost:
        """Say how certain a cost is, and why."""
        missing: list[str] = []
        disagreements: list[str] = []
        assumptions = [inputs.assumption] if inputs.assumption else []
        for line, rate in unusual:
            if rate is None:
                has_price = self.tariffs(line.model, inputs)
                lacking = f"no {line.kind} rate for {line.model}"
                missing.append(lacking if has_price else self._no_price(line.model, inputs))
                continue
            if rate.assumption:
                assumptions.append(rate.assumption)
            if rate.disagreement:
                disagreements.append(rate.disagreement)
        model = inputs.model
        model_tariffs = self.tariffs(model, inputs)
        if not model_tariffs and not charges:
            missing.append(self._no_price(model, inputs))
        is_unknown = bool(missing) and all(charge.rate is None for charge in charges)
        if model_tariffs and model_tariffs[0].has_hidden_fee:
            missing.append("a fee for each request or search is also billed, and has no rate")
        if inputs.is_undated and not is_unknown:
            assumptions.append(UNDATED)
        notes = missing + assumptions + disagreements
        note = "; ".join(dict.fromkeys(notes)) if notes else None
        if not (missing or assumptions) and inputs.usage_status == "final":
            return Cost(total, "priced", note, tuple(charges))
        if is_unknown:
            return Cost(None, "unknown", note, tuple(charges))
        is_partial = missing or inputs.usage_status == "partial"
        return Cost(total, "partial" if is_partial else "estimated", note, tuple(charges))


@lru_cache(maxsize=256)
def _api_named(name: str) -> "ApiSpec":
    from tokenbook.wire.routes import api_named  # Most commands never need the formats.

    return api_named(name)


def priced_model(api: "ApiSpec", url_model: str | None, response_model: str | None) -> str | None:
    """Prefer the URL's model if it has one, since only that id shows a regional price."""
    return url_model if api.model_is_in_url else response_model


def call_terms(call: Call, tier: str | None, region: str | None) -> PricingTerms:
    account = call.account or DEFAULT_ACCOUNT
    return PricingTerms(
        call.provider, tier, region, call.completion_window, call.mode, account, call.api
    )


def _unbilled_token_rate(tariffs: list[Tariff], kind: str, inputs: PricingInput) -> Rate | None:
    """Return a zero rate for the tokens of a model that is billed by audio time instead."""
    if not (tariffs and is_token_kind(kind) and any(item.kind == "audio" for item in inputs.items)):
        return None
    by_time = None if any(t.has_input_rate for t in tariffs) else find_rate(tariffs, "audio", 0)
    return by_time and replace(by_time, usd=Decimal(0), numerator=0)


def _at_no_charge(charges: Iterable[Charge], reason: NoChargeReason) -> tuple[Charge, ...]:
    source = "free" if reason == "free" else "in the stated price"
    return tuple(
        replace(line, rate=Decimal(0), source=source, cost_nanos=0, no_charge_reason=reason)
        for line in charges
    )


def _with_stated_cost(listed: Cost, inputs: PricingInput, nanos: int) -> Cost:
    """Use the cost that the provider reported. The usage keeps its charges, at zero cost."""
    stated = Charge(inputs.model, STATED, 1, 0, usd(nanos), "the provider's response", nanos)
    lines = (*_at_no_charge(listed.charges, "stated"), stated)
    status: CostStatus = "estimated" if inputs.assumption else "priced"
    status = "partial" if inputs.usage_status == "partial" else status
    has_list_value = listed.cost_status in ("priced", "estimated") and listed.charges
    list_nanos = listed.cost_nanos if has_list_value else None
    return Cost(nanos, status, inputs.assumption, lines, BILLED, list_nanos)


def lazy_pricer(home: Path) -> Callable[[Call], Call]:
    """Reprice calls with a home folder's prices, which are loaded only if one needs it."""
    load = cache(lambda: PriceBook(load_settings(home), Catalog(home)))
    return lambda call: load().reprice(call)


class CurrentPrices:
    """Holds the current `PriceBook`, and reloads it when its files change."""

    def __init__(self, home: Path, settings: Settings | None = None) -> None:
        """Until the first refresh, `book` uses `settings`, or only the list prices if None."""
        self.home = home
        self._watcher = SettingsWatcher(home)
        self.book = PriceBook(settings or Settings(), Catalog(home if settings else None))

    def refresh(self, preload: bool = False) -> PriceBook:
        """Reload if a file has changed. An invalid file raises, and `book` is left as it was."""
        versions = self._watcher.find_change(bool(self.book.settings.budgets))
        book = self.book  # Read it after that check, as another thread may just have reloaded it.
        if versions is not None:
            book = PriceBook(load_settings(self.home), Catalog(self.home))
        if preload:  # Decode the common tables now, so that no call waits for them.
            for table in FEATURED_TABLES:
                book.catalog.listings(table)
            for provider in FEATURED_PROVIDERS:
                book.catalog.litellm.keys_at(provider.name)
        if versions is not None:
            self.book, self._watcher.loaded = book, versions
        return book

    def reprice(self, call: Call) -> Call:
        return self.book.reprice(call)

    def fall_back(self) -> bool:
        """Use the last valid settings, if they are broken at start-up. False if none are saved."""
        with suppress(SettingsError):
            if settings := last_good_settings(self.home):
                # Set it in two steps, so that budgets apply even if the fetched prices are broken.
                self.book = PriceBook(settings, Catalog())
                self.book = PriceBook(settings, Catalog(self.home))
                return True
        return False
