"""Turns usage into charge lines, each rounded once to a nano-dollar."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Settings
from tokenbook.model.call import BILLED, DEFAULT_ACCOUNT, SUBSCRIPTION, Call, Charge, NoChargeReason
from tokenbook.model.money import NANOS_PER_USD, divide_half_even, usd
from tokenbook.model.usage import SETTLED, CostStatus, UsageItem, UsageStatus, is_token_kind
from tokenbook.pricing.catalog import Catalog
from tokenbook.pricing.lookup import PriceLookup, PriceMatch
from tokenbook.pricing.tariff import PricingTerms, Rate, Tariff, build_tariff, find_rate
from tokenbook.providers.registry import provider_named

# No single request costs this much; the limit also keeps sums within the store's integers.
MAX_LINE_NANOS = 1_000_000 * NANOS_PER_USD
STATED = "stated"
UNDATED = "the call has no time, and is priced at the rates of the day it was recorded"


class Cost(msgspec.Struct, frozen=True, gc=False):
    """Named as the fields of a Call."""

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
    """All that pricing needs to know of a call."""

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


class _Tariffs:
    """An offer, with the tariffs that have been built from it."""

    def __init__(self, offer: PriceMatch) -> None:
        self.offer = offer
        self.built: dict[tuple[PricingTerms, Decimal | None], Tariff] = {}


class PriceBook:
    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self.settings, self.catalog = settings, catalog
        self.lookup = PriceLookup(settings, catalog)
        self._regions = {(a.provider.name, a.name): a.settings.region for a in settings.accounts()}

        @lru_cache(maxsize=2048)
        def offers(provider: str, account: str, api: str | None, model: str) -> list[_Tariffs]:
            return list(map(_Tariffs, self.lookup.offers(provider, account, api, model)))

        self._offers = offers

    def cost(self, bill: PricingInput) -> Cost:
        if bill.usage_status in ("final", "partial"):
            cost = self._list_cost(bill)
        else:
            cost = NO_COST if bill.usage_status in ("none", SETTLED) else UNKNOWN_COST
        if bill.is_subscription:
            # The lines keep their rates, which are what the worth rests on.
            lines = tuple([_at_no_cost(line) for line in cost.charges])
            worth = cost.cost_nanos, cost.cost_status
            return Cost(0, "priced", cost.cost_note, lines, SUBSCRIPTION, *worth)
        if self.settings.free or provider_named(bill.terms.provider).prices.local_models:
            free = [item for item in bill.items if self.is_free(item.model or bill.model, bill)]
            if len(free) == len(bill.items) and self.is_free(bill.model, bill):
                lines = _at_no_charge(cost.charges, "free")
                return Cost(0, "priced", None, lines, "free", cost.cost_nanos)
            if free and cost.charges:
                cost = self._partly_free(bill, free)
        return (
            cost if bill.stated_nanos is None else _with_stated_cost(cost, bill, bill.stated_nanos)
        )

    def reprice(self, call: Call) -> Call:
        """The same call with its lines priced again, at the rates of its own time."""
        lines = [line for line in call.charges if line.kind != STATED]
        # A region may be set only after the calls that it is for.
        region = call.region or self._regions.get((call.provider, call.account or DEFAULT_ACCOUNT))
        bill = PricingInput(
            [
                UsageItem(line.kind, line.quantity, line.context_tokens, line.model)
                for line in lines
            ],
            call.usage_status,
            # On Bedrock the lines keep the URL's model, which is the one that has a price.
            lines[0].model if lines and call.api == "invoke_model" else call.model,
            call.price_time_ms or call.time_ms,
            call_terms(call, call.tier, region),
            call.key,
            call.stated_nanos,
            call.assumption,
            call.price_time_ms is None,
            call.billing == SUBSCRIPTION,
        )
        fields: dict[str, Any] = msgspec.structs.asdict(self.cost(bill))
        return replace(call, **fields)

    def tariffs(self, model: str | None, bill: PricingInput) -> list[Tariff]:
        """The user's tariff and then the listed one, of those that there are for that time."""
        found: list[Tariff] = []
        terms = bill.terms
        for tariffs in (
            self._offers(terms.provider, terms.account, terms.api, model) if model else ()
        ):
            card = tariffs.offer.card
            if (found and card.configured) or not card.covers(bill.time_ms):
                continue
            # A price that the user wrote is already the one that they pay.
            discounted = self.settings.discounts and not card.configured
            key = terms, self._discount(model, bill) if discounted else None
            tariff = tariffs.built.get(key)
            if tariff is None:
                tariff = tariffs.built[key] = build_tariff(tariffs.offer, *key)
            found.append(tariff)
            if not card.configured:
                break
        return found

    def offers(self, terms: PricingTerms, model: str) -> list[PriceMatch]:
        return [
            found.offer for found in self._offers(terms.provider, terms.account, terms.api, model)
        ]

    def _discount(self, model: str | None, bill: PricingInput) -> Decimal | None:
        for discount in self.settings.discounts:
            if discount.covers(
                bill.terms.provider, bill.terms.account, model, bill.key, bill.time_ms
            ):
                return discount.percent
        return None

    def is_free(self, model: str | None, bill: PricingInput) -> bool:
        terms = bill.terms
        for deal in self.settings.free:
            if deal.covers(terms.provider, terms.account, model, bill.key, bill.time_ms):
                return True
        pattern = provider_named(terms.provider).prices.local_models
        runs_locally = bool(pattern and re.match(pattern, model or ""))
        return runs_locally and not self.tariffs(model, bill)

    def _partly_free(self, bill: PricingInput, free: list[UsageItem]) -> Cost:
        """One call can use several models, of which a deal covers only some."""
        paid = self._list_cost(replace(bill, items=[i for i in bill.items if i not in free]))
        lines = _at_no_charge(self._list_cost(replace(bill, items=free)).charges, "free")
        return replace(paid, charges=lines + paid.charges)

    def _list_cost(self, bill: PricingInput) -> Cost:
        charges = []
        total = 0
        gaps: list[str] = []
        assumed = [bill.assumption] if bill.assumption else []
        model = bill.model
        own = self.tariffs(model, bill)
        for item in bill.items:
            name = item.model or model
            tariffs = own if name == model else self.tariffs(name, bill)
            kind, quantity, context = item.kind, item.quantity, item.context_tokens
            rate = find_rate(tariffs, kind, context) or _rate_of_unbilled_tokens(
                tariffs, kind, bill
            )
            nanos = quantity * rate.numerator if rate else 0
            if rate and rate.denominator != 1:
                nanos = divide_half_even(nanos, rate.denominator)
            if rate is None or nanos > MAX_LINE_NANOS:
                charges.append(Charge(name, kind, quantity, context, None, None, None))
                gaps.append(f"no {kind} rate for {name}" if tariffs else _no_price(name))
                continue
            charges.append(Charge(name, kind, quantity, context, rate.usd, rate.source, nanos))
            total += nanos
            if rate.assumption:
                assumed.append(rate.assumption)
        if not own and not charges:
            gaps.append(_no_price(model))
        is_unknown = bool(gaps) and all(charge.rate is None for charge in charges)
        if own and own[0].has_hidden_fee:
            gaps.append("a fee for each request or search is billed too, and has no rate")
        if bill.is_undated and not is_unknown:
            assumed.append(UNDATED)
        if not (gaps or assumed) and bill.usage_status == "final":
            return Cost(total, "priced", None, tuple(charges))
        note = "; ".join(dict.fromkeys(gaps + assumed)) or None
        if is_unknown:
            return Cost(None, "unknown", note, tuple(charges))
        status: CostStatus = "partial" if gaps or bill.usage_status == "partial" else "estimated"
        return Cost(total, status, note, tuple(charges))


def call_terms(call: Call, tier: str | None, region: str | None) -> PricingTerms:
    account = call.account or DEFAULT_ACCOUNT
    return PricingTerms(
        call.provider, tier, region, call.completion_window, call.mode, account, call.api
    )


def _rate_of_unbilled_tokens(tariffs: list[Tariff], kind: str, bill: PricingInput) -> Rate | None:
    """A model that is billed by time may count its tokens too. They are free beside the time."""
    if not is_token_kind(kind) or not any(item.kind == "audio" for item in bill.items):
        return None
    by_time = None if any(t.sets_input for t in tariffs) else find_rate(tariffs, "audio", 0)
    return by_time and replace(by_time, usd=Decimal(0), numerator=0)


def _at_no_charge(charges: Iterable[Charge], reason: NoChargeReason) -> tuple[Charge, ...]:
    source = "free" if reason == "free" else "in the stated price"
    return tuple(
        replace(line, rate=Decimal(0), source=source, cost_nanos=0, no_charge_reason=reason)
        for line in charges
    )


def _at_no_cost(line: Charge) -> Charge:
    return Charge(
        line.model, line.kind, line.quantity, line.context_tokens, line.rate, line.source, 0
    )


def _with_stated_cost(ours: Cost, bill: PricingInput, nanos: int) -> Cost:
    """The host's price is the cost. The usage keeps its lines, at no charge of their own."""
    stated = Charge(bill.model, STATED, 1, 0, usd(nanos), "the host's reply", nanos)
    lines = (*_at_no_charge(ours.charges, "stated"), stated)
    status: CostStatus = "estimated" if bill.assumption else "priced"
    status = "partial" if bill.usage_status == "partial" else status
    list_nanos = (
        ours.cost_nanos if ours.cost_status in ("priced", "estimated") and ours.charges else None
    )
    return Cost(nanos, status, bill.assumption, lines, BILLED, list_nanos)


def _no_price(model: str | None) -> str:
    return f"no price for {model} on that day" if model else "the model is not known"
