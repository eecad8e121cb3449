"""Turns usage into charge lines, each rounded once to a nano-dollar."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from tokenbook.core.call import Call, Charge
from tokenbook.core.money import NANOS_PER_USD, divide_half_even
from tokenbook.core.price_entry import PriceEntry
from tokenbook.core.usage import CostStatus, Item, UsageStatus
from tokenbook.pricing.lookup import Offer, offers
from tokenbook.pricing.tariff import Tariff, Terms, build_tariff

# No single request costs this much; the limit also keeps sums within the store's integers.
MAX_LINE_NANOS = 1_000_000 * NANOS_PER_USD
UNDATED = "the call has no time, and is priced at the rates of the day it was recorded"


class Cost(msgspec.Struct, frozen=True, gc=False):
    """Named as the fields of a Call."""

    cost_nanos: int | None
    cost_status: CostStatus
    cost_note: str | None = None
    charges: tuple[Charge, ...] = ()


FREE = Cost(0, "priced")
UNKNOWN = Cost(None, "unknown")


class _Priced:
    """An offer, with the tariffs that have been built from it."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.covers = offer.card.covers
        self.tariffs: dict[Terms, Tariff] = {}


class PriceBook:
    def __init__(self, configured: Iterable[PriceEntry] = ()) -> None:
        entries = tuple(configured)

        @lru_cache(maxsize=2048)
        def priced(provider: str, model: str) -> list[_Priced]:
            return [_Priced(offer) for offer in offers(provider, model, entries)]

        self._priced = priced

    def cost(
        self,
        items: Sequence[Item],
        usage_status: UsageStatus,
        model: str | None,
        time_ms: int,
        terms: Terms,
        assumptions: Iterable[str | None] = (),
    ) -> Cost:
        if usage_status not in ("final", "partial"):
            return FREE if usage_status == "none" else UNKNOWN
        charges = []
        total = 0
        gaps: list[str] = []
        assumed = list(filter(None, assumptions))
        source, tariff = own = self._tariff(model, time_ms, terms)
        for item in items:
            name = item.model or model
            source, tariff = own if name == model else self._tariff(name, time_ms, terms)
            kind, quantity, context = item.kind, item.quantity, item.context_tokens
            rate = None
            for above, rates in tariff:
                if context > above or not above:
                    rate = rates.get(kind)
                    break
            nanos = divide_half_even(quantity * rate.numerator, rate.denominator) if rate else 0
            if rate is None or nanos > MAX_LINE_NANOS:
                charges.append(Charge(name, kind, quantity, context, None, None, None))
                gaps.append(f"no {kind} rate for {name}" if tariff else _no_price(name))
                continue
            charges.append(Charge(name, kind, quantity, context, rate.usd, source, nanos))
            total += nanos
            if rate.assumption:
                assumed.append(rate.assumption)
        if not items and not own[1]:
            gaps.append(_no_price(model))
        elif source and _has_hidden_fee(model, terms):
            assumed.append("a fee for each search is billed too, and no reply shows it")
            usage_status = "partial"
        if not (gaps or assumed) and usage_status == "final":
            return Cost(total, "priced", None, tuple(charges))
        note = "; ".join(dict.fromkeys(gaps + assumed)) or None
        if gaps and all(charge.rate is None for charge in charges):
            return Cost(None, "unknown", note, tuple(charges))
        status: CostStatus = "partial" if gaps or usage_status == "partial" else "estimated"
        return Cost(total, status, note, tuple(charges))

    def reprice(self, call: Call) -> Call:
        """The same call with its lines priced again, at the rates of its own time."""
        items = [Item(c.kind, c.quantity, c.context_tokens, c.model) for c in call.charges]
        terms = Terms(call.provider, call.tier, call.region, call.completion_window)
        undated = UNDATED if call.price_time_ms is None else None
        time_ms = call.price_time_ms or call.time_ms
        cost = self.cost(
            items, call.usage_status, call.model, time_ms, terms, (call.assumption, undated)
        )
        fields: dict[str, Any] = msgspec.structs.asdict(cost)
        return msgspec.structs.replace(call, **fields)

    def _tariff(self, model: str | None, time_ms: int, terms: Terms) -> tuple[str | None, Tariff]:
        for priced in self._priced(terms.provider, model) if model else ():
            if priced.covers(time_ms):
                tariff = priced.tariffs.get(terms)
                if tariff is None:
                    tariff = priced.tariffs[terms] = build_tariff(priced.offer, terms)
                return priced.offer.card.source, tariff
        return None, []


def _no_price(model: str | None) -> str:
    return f"no price for {model} on that day" if model else "the model is not known"


def _has_hidden_fee(model: str | None, terms: Terms) -> bool:
    return terms.provider == "openai" and "-search-" in (model or "")
