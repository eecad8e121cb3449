"""Reports on prices: the calls that lack a rate, a model's rates, and an example call's cost."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from itertools import chain

import msgspec
from msgspec.structs import replace

from tokenbook.config.prices import Rates
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.reader import CallReader
from tokenbook.model.call import DEFAULT_ACCOUNT, SUBSCRIPTION, Call
from tokenbook.model.errors import InputError, suggest
from tokenbook.model.periods import DAY_MS, day_start_ms, from_ms
from tokenbook.model.usage import UsageItem
from tokenbook.pricing.book import Cost, PriceBook, PricingInput
from tokenbook.pricing.cards import RateCard
from tokenbook.pricing.lookup import PriceMatch, bundled_prices
from tokenbook.pricing.tariff import BILLED_AS, PricingTerms
from tokenbook.providers.registry import PROVIDERS, provider_named
from tokenbook.reports.report import ReportLine

# Calls with final usage and an incomplete cost, which can only be missing a rate.
LACKS_A_RATE = (Filter("usage_status", ("final",)), Filter("cost_status", ("partial", "unknown")))
# Calls whose cost is uncertain, and subscription calls whose list value is.
_UNCERTAIN = [
    Query(where=(Filter(status, ("estimated", "partial", "unknown")),))
    for status in ("cost_status", "list_status")
]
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
    for call in chain.from_iterable(map(store.calls, _UNCERTAIN)):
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
                entry = unpriced.setdefault(key, MissingRates(*key))
                entry.calls += 1
                entry.kinds.update(kinds)
    return PricingProblems(
        sorted(unpriced.values(), key=lambda entry: -entry.calls),
        repriceable,
        [UncertainCalls(*cause, calls) for cause, calls in usage.most_common()],
        [UncertainCalls(*cause, calls) for cause, calls in estimates.most_common()],
    )


def top_unpriced_models(store: CallReader, book: PriceBook) -> list[UnpricedModel]:
    """Return the models with the most calls that lack a rate, reading only their latest calls."""
    query, models = Query(("provider", "model"), LACKS_A_RATE), []
    for group, totals in store.top(query, _MAX_MODELS, "calls").items():
        provider, name = (str(value or "") for value in group)
        where = *LACKS_A_RATE, Filter("provider", (provider,)), Filter("model", (name,))
        repriced = list(map(book.reprice, store.page(Query(where=where), _CALLS_SAMPLED)))
        kinds: dict[str, set[str]] = {}
        for call in repriced:
            for model, settings in _missing_rates(call).items():
                kinds.setdefault(model, set()).update(settings)
        entries = [MissingRates(provider, model, totals.calls, kinds[model]) for model in kinds]
        is_priced_now = all(call.cost_status in ("priced", "estimated") for call in repriced)
        models.append(UnpricedModel(ReportLine(group, totals), entries, is_priced_now))
    return models


def _missing_rates(call: Call) -> dict[str, set[str]]:
    """Return, for each model, the `[[prices]]` settings that would price the rest of the call."""
    missing: dict[str, set[str]] = {}
    for line in call.charges:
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


# Where a model is looked for when no provider is named: its maker, not a reseller.
_MAKERS = [provider.name for provider in PROVIDERS.values() if provider.models]


class ListedPrice(msgspec.Struct, frozen=True):
    """One model's rates at one provider, for a period."""

    provider: str
    model: str
    since: date | None
    until: date | None
    # The UTC hours of each day in which it applies, as "01:00-04:00".
    hours: str | None
    rates: dict[str, Decimal]
    # By the number of prompt tokens above which they apply.
    long_context: dict[int, dict[str, Decimal]]
    tiers: list[str]
    source: str
    note: str | None


def search_prices(
    book: PriceBook, text: str, provider: str | None, day: date | None
) -> list[ListedPrice]:
    """Find the prices that apply on a day. With no day, find those of every day."""
    if provider and provider not in (names := providers_in(book)):
        raise InputError(f"There is no provider {provider!r}. {suggest(provider, names)}")
    wanted = text.lower()
    prices: list[ListedPrice] = []
    for name in [provider] if provider else _providers(book):
        models = {model: cards for model, cards in _models(book, name) if wanted in model}
        for model, cards in models.items():
            # Some listed names are labels that no response uses, so a lookup finds nothing.
            listed = [PriceMatch(card, model, name, model) for card in reversed(cards)]
            offers = book.lookup.matches(name, DEFAULT_ACCOUNT, None, model) or listed
            prices += _prices(name, model, offers, day)
        if wanted and not models:  # It may be a dated snapshot or an alias of a listed name.
            offers = book.lookup.matches(name, DEFAULT_ACCOUNT, None, wanted)
            if name != "*":
                offers = [o for o in offers if o.provider == name and not o.is_for_any_provider]
            prices += _prices(name, wanted, offers, day)
    return prices


def prices_in_use(
    book: PriceBook, models: Iterable[tuple[str, str]], day: date | None
) -> list[ListedPrice]:
    """Return the prices of these providers and models, named as they are on calls."""
    return [
        price
        for provider, model in models
        for offers in [book.lookup.matches(provider, DEFAULT_ACCOUNT, None, model)]
        for price in _prices(provider, model, offers, day)
    ]


def providers_in(book: PriceBook) -> list[str]:
    names = {account.provider.name for account in book.settings.accounts()}
    return sorted(names | {entry.provider for entry in book.settings.prices})


def _providers(book: PriceBook) -> list[str]:
    named = [entry.provider for entry in book.settings.prices]
    return list(dict.fromkeys([*PROVIDERS, *named]))


def _models(book: PriceBook, provider: str) -> Iterator[tuple[str, tuple[RateCard, ...]]]:
    for entry in (*book.settings.prices, *bundled_prices()):
        if entry.provider == provider:
            yield entry.model.lower(), ()
    profile = provider_named(provider)
    rules = profile.prices
    for table in rules.tables[:1]:
        for listing in book.catalog.listings(table):
            if profile.makes(listing.model) or not rules.sells_only_own_models:
                yield listing.model, () if rules.borrows_table else listing.cards


def _prices(
    provider: str, model: str, offers: list[PriceMatch], day: date | None
) -> list[ListedPrice]:
    """List a model's prices over time. Each ends when one that takes precedence begins."""
    periods: list[tuple[ListedPrice, list[PriceMatch]]] = []
    for index, offer in enumerate(offers):
        card = offer.card
        above = [o.card for o in offers[:index] if o.card.hours in (None, card.hours)]
        ends = [other.since_ms or 0 for other in above if not other.until_ms]
        until_ms = min([*ends, card.until_ms] if card.until_ms else ends, default=None)
        if until_ms is not None and until_ms <= (card.since_ms or 0):
            continue
        price = _price(provider, model, offer, until_ms)
        later = periods[-1][0] if periods else None
        if later and price == replace(
            later, since=price.since, until=price.until, tiers=price.tiers
        ):
            # Only a tier's rates changed, which does not count as a new price.
            periods[-1] = replace(later, since=price.since), [*periods[-1][1], offer]
        else:
            periods.append((price, [offer]))
    if day:
        moments = {day_start_ms(day) + (offer.card.hours or (0,))[0] for offer in offers}
        in_force = [next((o for o in offers if o.card.covers(ms)), None) for ms in moments]
        periods = [period for period in periods if any(offer in in_force for offer in period[1])]
    return [price for price, _ in reversed(periods)]


def _price(provider: str, model: str, offer: PriceMatch, until_ms: int | None) -> ListedPrice:
    card = offer.card
    hours = card.hours and "-".join(
        f"{ms // 3_600_000:02d}:{ms // 60_000 % 60:02d}" for ms in card.hours
    )
    return ListedPrice(
        provider,
        model,
        from_ms(card.since_ms).date() if card.since_ms else None,
        from_ms(until_ms - DAY_MS).date() if until_ms else None,
        hours or None,
        card.bands[0].rates,
        {band.above: band.rates for band in card.bands[1:]},
        sorted([*card.tier_bands, *card.tier_multipliers]),
        card.source,
        offer.assumption,
    )


class Workload(msgspec.Struct, frozen=True):
    """The token counts and tier of an example call."""

    input_tokens: int
    cached_tokens: int
    output_tokens: int
    tier: str | None = None

    def items(self) -> list[UsageItem]:
        if self.cached_tokens > self.input_tokens:
            raise InputError("--cached is part of --input, so it cannot be larger.")
        counts = {
            "input": self.input_tokens - self.cached_tokens,
            "cache_read": self.cached_tokens,
            "output": self.output_tokens,
        }
        return [
            UsageItem(kind, count, self.input_tokens) for kind, count in counts.items() if count
        ]


def cost_of_one_call(
    book: PriceBook, name: str, workload: Workload, time_ms: int
) -> tuple[str, str, Cost]:
    """Price a call to `name`, a model or provider/model, and return which ones were meant."""
    provider, _, model = name.partition("/")
    known = {account.provider.name for account in book.settings.accounts()}
    candidates = (
        [(provider, model)] if model and provider in known else [(p, name) for p in _MAKERS]
    )
    for provider, model in candidates:
        pricing = PricingInput(
            workload.items(), "final", model, time_ms, PricingTerms(provider, workload.tier)
        )
        if book.tariffs(model, pricing):
            return provider, model, book.cost(pricing)
    raise InputError(
        f"There is no price for {name!r} on that day. Name its host, as in groq/{name}, "
        "or look for it with `tokenbook prices TEXT`."
    )
