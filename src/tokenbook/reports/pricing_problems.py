"""Finds the calls that are not fully priced, and the settings that would price them."""

import re
from collections import Counter
from decimal import Decimal
from itertools import chain

import msgspec

from tokenbook.config.prices import Rates
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.reader import CallReader
from tokenbook.model.call import SUBSCRIPTION, Call
from tokenbook.model.errors import UNPRICED
from tokenbook.model.money import usd
from tokenbook.model.periods import now_ms
from tokenbook.pricing.book import PriceBook, PricingInput, call_terms
from tokenbook.pricing.gateways import GatewayTable, gateway_table
from tokenbook.pricing.tariff import BILLED_AS, DISAGREEMENT, PricingTerms, build_tariff, find_rate
from tokenbook.providers.registry import provider_named
from tokenbook.reports.report import ReportLine

# Calls with final usage and an incomplete cost, which can only be missing a rate.
LACKS_A_RATE = (Filter("usage_status", ("final",)), Filter("cost_status", ("partial", "unknown")))
# A blocking budget rejects the calls to a model with no price, so they show no usage.
REJECTED_AS_UNPRICED = (Filter("error", (UNPRICED,)),)
# The rates to ask for if a model of these APIs has no price. The others need input and output.
_KINDS_TO_HOLD = {
    "embeddings": ("input",),
    "rerank": ("search_unit",),
    "speech": ("characters",),
    "transcription": ("audio",),
    "images": ("image_generation",),
    "videos": ("video",),
    "documents": ("page",),
    "extraction": ("page",),
}
# Calls whose cost is uncertain, and subscription calls whose list value is.
_UNCERTAIN = ("estimated", "partial", "unknown")
_UNCERTAIN_COST = Query(where=(Filter("cost_status", _UNCERTAIN),))
_UNCERTAIN_LIST_VALUE = Query(where=(Filter("list_status", _UNCERTAIN),))
_UNCERTAIN_LIST_COUNTS = [f"subscription_{status}" for status in _UNCERTAIN]
# The setting that prices each kind of usage that has no setting of its own.
_SETTING_FOR = BILLED_AS | {"page_any_mode": "page"}
_PRUNED = "pruned while a rate was missing"
_MAX_MODELS = 20
_CALLS_SAMPLED = 10


class MissingRates(msgspec.Struct):
    """A model that needs a `[[prices]]` entry, and the settings (`kinds`) that the entry needs."""

    provider: str
    model: str
    calls: int = 0
    kinds: set[str] = set()
    # If `provider` is an unknown host: the settings that fit if it is a gateway.
    gateway: GatewayTable | None = None
    # The calls that a blocking budget rejected for lack of a price. They are not in `calls`.
    rejected_calls: int = 0


class UncertainCalls(msgspec.Struct, frozen=True):
    """A number of calls whose usage or cost is uncertain for the same reason."""

    provider: str
    api: str
    status: str
    note: str
    calls: int


class PricingProblems(msgspec.Struct, frozen=True):
    """Every reason why some calls are not fully priced, most frequent first."""

    unpriced: list[MissingRates]
    # The number of calls with unpriced charges that the current prices would fill in.
    repriceable: int
    usage: list[UncertainCalls]
    estimates: list[UncertainCalls]


class PriceDisagreement(msgspec.Struct):
    """The calls of one model that use a rate on which the two price lists differ."""

    provider: str
    model: str
    calls: int = 0
    cost_usd: Decimal = Decimal(0)
    notes: list[str] = []


class UnpricedModel(msgspec.Struct, frozen=True):
    """A model whose calls lack a rate. The line's group is the provider and the model."""

    line: ReportLine
    # Empty if the current prices cover its latest calls, or if no entry could.
    entries: list[MissingRates]
    is_priced_now: bool


def find_pricing_problems(store: CallReader, book: PriceBook) -> PricingProblems:
    """Read every call that is not fully priced, and group the calls by cause."""
    unpriced: dict[tuple[str, str], MissingRates] = {}
    repriceable = 0
    usage, estimates = Counter[tuple[str, str, str, str]](), Counter[tuple[str, str, str, str]]()
    queries = [_UNCERTAIN_COST]
    if any(map(any, store.sums(Query(), _UNCERTAIN_LIST_COUNTS).values())):  # This spares a scan.
        queries.append(_UNCERTAIN_LIST_VALUE)
    for call in chain.from_iterable(map(store.calls, queries)):
        lacks_rate = any(line.rate is None for line in call.charges)
        if call.usage_status != "final" and not call.writer:
            cause = "; ".join(filter(None, (call.error, _note_without_counts(call))))
            usage[call.provider, call.api, call.usage_status, cause] += call.weight
        elif call.cost_note and not (lacks_rate and call.model):
            status = call.list_status or call.cost_status
            estimates[call.provider, call.api, status, call.cost_note] += call.weight
        if lacks_rate and call.summarizes:
            estimates[call.provider, call.api, call.cost_status, _PRUNED] += call.weight
        elif lacks_rate:
            repriced = book.reprice(call)
            repriceable += _amount(repriced) != _amount(call)
            for model, kinds in _missing_rates(repriced).items():
                key = call.provider, model
                if not (entry := unpriced.get(key)):
                    gateway = gateway_table(book, call, model)
                    entry = unpriced[key] = MissingRates(*key, gateway=gateway)
                entry.calls += 1
                entry.kinds.update(kinds)
    # One scan is much quicker than building the columns that would show which models they were.
    has_rejections = list(store.calls(Query(where=REJECTED_AS_UNPRICED), newest=1))
    for rejected in rejected_models(store, book) if has_rejections else ():
        entry = unpriced.setdefault((rejected.provider, rejected.model), rejected)
        entry.rejected_calls = rejected.rejected_calls
        entry.kinds |= rejected.kinds
    return PricingProblems(
        sorted(unpriced.values(), key=lambda entry: -entry.calls - entry.rejected_calls),
        repriceable,
        [UncertainCalls(*cause, calls) for cause, calls in usage.most_common()],
        [UncertainCalls(*cause, calls) for cause, calls in estimates.most_common()],
    )


def find_disagreements(store: CallReader, book: PriceBook) -> list[PriceDisagreement]:
    """Return them by cost. Only the calls of models that the lists disagree on are read."""
    found = {key: PriceDisagreement(*key) for key in sorted(_disputed_models(store, book))}
    if not found:
        return []
    where = tuple(map(Filter, ("provider", "model"), zip(*found, strict=True)))
    for call in store.calls(Query(where=where)):
        if entry := found.get((call.provider, call.model or "")):
            # A call that was stored before the lists differed has no note of its own.
            note = book.current_cost(call).cost_note
            if note and (notes := [n for n in note.split("; ") if n.startswith(DISAGREEMENT)]):
                entry.calls += call.weight
                entry.cost_usd += usd(call.cost_nanos or 0)
                entry.notes += [note for note in notes if note not in entry.notes]
    return sorted((entry for entry in found.values() if entry.calls), key=lambda e: -e.cost_usd)


def _disputed_models(store: CallReader, book: PriceBook) -> set[tuple[str, str]]:
    disputed = set()
    for group in store.sums(Query(("provider", "account", "model", "tier")), ("calls",)):
        provider, account, model, tier = (str(value or "") for value in group)
        terms = PricingTerms(provider, tier or None, account=account)
        names = {model}
        if provider_named(provider).quirks.prices_by_requested_model:
            # The id that was priced is only in the charges, and `model` may be shorter.
            where = Filter("provider", (provider,)), Filter("model", (model,))
            latest = store.page(Query(where=where), _CALLS_SAMPLED)
            names |= {line.model for call in latest for line in call.charges if line.model}
        compared = (m for name in names for m in book.matches(terms, name) if m.is_compared)
        if model and any(build_tariff(match, terms).disagreements for match in compared):
            disputed.add((provider, model))
    return disputed


def top_unpriced_models(store: CallReader, book: PriceBook) -> list[UnpricedModel]:
    """Return the models with the most calls that lack a rate, reading only their latest calls."""
    query, models = Query(("provider", "model"), LACKS_A_RATE), []
    for group, totals in store.top(query, _MAX_MODELS, "calls").items():
        provider, name = (str(value or "") for value in group)
        where = *LACKS_A_RATE, Filter("provider", (provider,)), Filter("model", (name,))
        repriced = list(map(book.reprice, store.page(Query(where=where), _CALLS_SAMPLED)))
        kinds = _missing_rates(*repriced)
        entries = [MissingRates(provider, model, totals.calls, kinds[model]) for model in kinds]
        is_priced_now = all(call.cost_status in ("priced", "estimated") for call in repriced)
        models.append(UnpricedModel(ReportLine(group, totals), entries, is_priced_now))
    return models


def rejected_models(store: CallReader, book: PriceBook) -> list[MissingRates]:
    """Return the models whose calls were rejected for lack of a price, and that still have none."""
    found: dict[tuple[str, str], MissingRates] = {}
    query = Query(("provider", "model"), REJECTED_AS_UNPRICED)
    for group, totals in store.top(query, _MAX_MODELS, "calls").items():
        provider, name = (str(value or "") for value in group)
        where = *REJECTED_AS_UNPRICED, Filter("provider", (provider,)), Filter("model", (name,))
        for call in store.page(Query(where=where), 1):
            # The model that lacks the price may be a fallback of the one that was asked for.
            if (model := call.unpriced_model) and (kinds := _rates_to_hold(book, call, model)):
                new = MissingRates(provider, model, 0, kinds, gateway_table(book, call, model))
                found.setdefault((provider, model), new).rejected_calls += totals.calls
    return list(found.values())


def _rates_to_hold(book: PriceBook, call: Call, model: str) -> set[str]:
    """Return the rates that the same call would lack if it were sent again now."""
    terms = call_terms(call, call.tier, call.region)
    pricing = PricingInput((), "final", model, now_ms(), terms, call.key)
    tariffs = book.tariffs(model, pricing)
    # Those APIs are billed in several ways, so any price may be enough.
    if book.is_free(model, pricing) or (tariffs and call.api in _KINDS_TO_HOLD):
        return set()
    kinds = _KINDS_TO_HOLD.get(call.api, ("input", "output"))
    return {kind for kind in kinds if not find_rate(tariffs, kind, 0)}


def _missing_rates(*calls: Call) -> dict[str, set[str]]:
    """Return, for each model, the `[[prices]]` settings that would price the rest of the calls."""
    missing: dict[str, set[str]] = {}
    for line in chain.from_iterable(call.charges for call in calls):
        setting = line.kind if line.kind in Rates.__struct_fields__ else _SETTING_FOR.get(line.kind)
        if line.rate is None and line.model and setting in Rates.__struct_fields__:
            missing.setdefault(line.model, set()).add(setting)
    return missing


def _amount(call: Call) -> int | None:
    return call.list_nanos if call.billing == SUBSCRIPTION else call.cost_nanos


def _note_without_counts(call: Call) -> str | None:
    """Make notes that differ only in their counts equal. A failure's note keeps its status."""
    note = call.usage_note
    return note if not note or (call.status or 0) >= 300 else re.sub(r"\b\d+\b", "N", note)
