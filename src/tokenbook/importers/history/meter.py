"""Turns the rows of a log into priced records.

A call is priced by tokenbook where its counts allow. Otherwise it keeps the log's cost, as an
estimate, unless that is 0, which trackers write for a model that they cannot price.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from tokenbook.importers import span_attributes as named
from tokenbook.importers.history.comparison import Comparison, CostTally, reason_for_difference
from tokenbook.importers.history.counts import usage_of
from tokenbook.importers.history.own_log import OWN_LOG
from tokenbook.importers.history.row import LogFormat, LogRow
from tokenbook.importers.history.trackers import CACHE_APART, LITELLM_NAMES
from tokenbook.importers.span_provider import ProviderFinder
from tokenbook.metering.finished import Repeats, digest, numbered, timed_id
from tokenbook.metering.response_only import Overrides, account_named
from tokenbook.model.call import DEFAULT_ACCOUNT, FIRST_RESULT, Call
from tokenbook.model.errors import InputError
from tokenbook.model.evidence import MINUTE_LOG_CLIENT
from tokenbook.model.money import MAX_LINE_NANOS, to_nanos, usd
from tokenbook.model.periods import DAY_MS, MINUTE_MS, now_ms
from tokenbook.model.response_ids import looks_random
from tokenbook.pricing.book import Cost, PriceBook, PricingInput
from tokenbook.pricing.tariff import PricingTerms
from tokenbook.providers.profile import Provider
from tokenbook.wire.decoding import normalize_tier, short_name

_FROM_MODEL = "the log names no provider, so the usual one for its model is assumed"
_UNCLEAR_CACHE = "it does not say whether its input includes the cache"
_MIN_COST, _MAX_COST = Decimal("1e-30"), usd(MAX_LINE_NANOS)
# A repeated row is recognised, for the comparison alone, among this many of the latest.
_RECENT_ROWS = 50_000


class _Host(NamedTuple):
    provider: Provider
    account: str | None
    region: str | None
    model: str | None
    assumption: str | None


class LogMeter:
    """Prices rows, and keeps the comparison with the costs that they state."""

    def __init__(self, book: PriceBook, overrides: Overrides) -> None:
        self._book, self._overrides, self._now_ms = book, overrides, now_ms()
        self._finder = ProviderFinder(book.settings)
        self._account = account_named(book, overrides.provider) if overrides.provider else None
        self._host = lru_cache(maxsize=4096)(self._find_host)
        self._tallies: defaultdict[str, CostTally] = defaultdict(CostTally)
        self._recent: set[str] = set()
        self._older: set[str] = set()
        # The rows that may count the cache in two ways, and the providers of those that showed how.
        self.unclear_rows = 0
        self._seen_apart: set[str] = set()

    def comparisons(self) -> list[Comparison]:
        return [tally.comparison(title) for title, tally in self._tallies.items()]

    def records(self, form: LogFormat, row: LogRow, occurrences: Counter[str]) -> list[Call]:
        """Return the row's record, or none if it is not a billed call. Raises InputError."""
        for cost in (row.cost, row.billed):
            if cost and not _MIN_COST < cost < _MAX_COST:
                raise InputError("its cost is negative, or too large for one call")
        if row.not_a_call:
            self._tallies[form.title].add(row.cost, 0, row.not_a_call if row.cost else None)
            return []
        if not row.time and form.client != OWN_LOG.client:
            raise InputError(f"it has no time, which {form.title} always gives")
        record, reason = self._record(form, row, occurrences)
        tally = self._tallies[form.title]
        if record.id in self._recent or record.id in self._older:
            tally.add(row.cost, 0, "repeated rows" if row.cost else None)
        else:
            tally.add(row.cost, record.cost_nanos, reason)
            self._recent.add(record.id)
            if len(self._recent) > _RECENT_ROWS:
                self._recent, self._older = set(), self._recent
        return [record]

    def _record(
        self, form: LogFormat, row: LogRow, occurrences: Counter[str]
    ) -> tuple[Call, str | None]:
        """Return the record, and why its cost is not the log's."""
        host = self._host(short_name(row.provider), row.url, row.model or self._overrides.model)
        http_status = _http_status(row.status)
        row.has_failed = row.has_failed or (http_status or 0) >= 400
        if row.cache_is_apart is None and host.provider.name in CACHE_APART:
            self._infer_cache(row, host.provider.name)
        usage, status, note = usage_of(row, host.provider, http_status)
        tier = "batch" if self._overrides.batch else normalize_tier(row.tier)
        api, provider = "embeddings" if row.is_embedding else "chat", host.provider.name
        account, time_ms = host.account or DEFAULT_ACCOUNT, row.time or self._now_ms
        terms = PricingTerms(provider, tier, host.region, None, None, account, api)
        known = usage.items, status, host.model, time_ms, terms
        inputs = PricingInput(*known, assumption=host.assumption, is_undated=not row.time)
        inputs, cost = self._price(form, row, inputs)
        tags, response_id = row.parsed_tags(), short_name(row.response_id)
        call_id = _record_id(form, row, tags.user, occurrences)
        is_shortened = row.lacks_seconds and form.client == OWN_LOG.client
        # Built in steps, because Python is slower at calls with 15 or more keywords.
        record = Call(
            id=call_id,
            time_ms=time_ms,
            recorded_ms=self._now_ms,
            price_time_ms=row.time,
            source="import",
            provider=provider,
            account=host.account,
            api=api,
            endpoint="",
            client=MINUTE_LOG_CLIENT if is_shortened else form.client,
            feature=tags.feature,
            user=tags.user,
            session=tags.session,
            tags=tags.others,
        )
        record = replace(
            record,
            model=host.model,
            response_id=response_id,
            status=http_status,
            error="error" if row.has_failed else None,
            finish_reason=short_name(row.finish_reason),
            tier=tier,
            region=host.region,
            latency_ms=_duration(row.latency_ms, row.time, row.end_time),
            first_token_ms=_duration(row.first_token_ms, row.time, row.first_token_time),
            retold=True,
            # A tracker may export a row both before and after its usage has arrived.
            revision=FIRST_RESULT + (inputs.usage_status == "final"),
            # Rows that share an id which is not unique are separate calls.
            variant=f"v{call_id}" if response_id and not looks_random(response_id) else None,
            assumption=inputs.assumption,
            stated_nanos=inputs.stated_nanos,
        )
        record = replace(
            record,
            input_tokens=usage.input_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            usage_status=inputs.usage_status,
            usage_note=note,
            cost_nanos=cost.cost_nanos,
            cost_status=cost.cost_status,
            cost_note=cost.cost_note,
            charges=cost.charges,
            billing=cost.billing,
            list_nanos=cost.list_nanos,
        )
        return record, reason_for_difference(self._book, row, inputs, cost)

    def _infer_cache(self, row: LogRow, provider: str) -> None:
        cached = (row.cache_read_tokens or 0) + (row.cache_write_tokens or 0)
        apart = (row.input_tokens or 0) + (row.output_tokens or 0) + cached
        if cached > (row.input_tokens or 0) or (cached and row.total_tokens == apart):
            self._seen_apart.add(provider)
        elif cached:
            # A total of just the input and the output fits both ways.
            row.cache_is_apart = provider in self._seen_apart
            row.missing_detail = row.missing_detail or _UNCLEAR_CACHE
            self.unclear_rows += 1

    def _price(
        self, form: LogFormat, row: LogRow, inputs: PricingInput
    ) -> tuple[PricingInput, Cost]:
        book, lack = self._book, row.missing_detail
        if row.billed is not None:
            inputs = replace(inputs, usage_status="final", stated_nanos=to_nanos(row.billed))
            return inputs, book.cost(inputs)
        cost = book.cost(inputs)
        if row.cost and (lack or cost.cost_status in ("partial", "unknown")):
            has_counts = inputs.usage_status == "final"
            why = lack or ("tokenbook lacks a price" if has_counts else "its counts are incomplete")
            assumption = f"the cost is the one that {form.title} states, as {why}"
            inputs = replace(
                inputs, usage_status="final", stated_nanos=to_nanos(row.cost), assumption=assumption
            )
        elif lack and inputs.items:
            inputs = replace(inputs, assumption=f"priced from the log's counts, though {lack}")
        else:
            return inputs, cost
        return inputs, book.cost(inputs)

    def _find_host(self, name: str | None, url: str | None, model: str | None) -> _Host:
        model = short_name(model and model.replace("\0", ""))
        spelling = "_".join((name or "").replace("\0", "").split())
        spelling = LITELLM_NAMES.get(spelling, spelling)
        attributes: dict[str, Any] = {named.PROVIDER[0]: spelling, named.REQUESTED_MODEL[0]: model}
        with suppress(ValueError):
            address = urlsplit(url or "")
            attributes |= {named.HOST[0]: address.hostname, named.PORT[0]: address.port}
        found = self._finder.find({key: value for key, value in attributes.items() if value})
        if model:
            # LiteLLM puts the provider before the model.
            model = model.removeprefix(f"{name}/").removeprefix(found.model_prefix)
            if model.startswith(("projects/", "models/")):
                model = model.rpartition("/")[2]
        is_unknown = found.assumption or not (name or found.provider.is_built_in)
        if (account := self._account) and (is_unknown or account.provider == found.provider):
            own = None if account.name == DEFAULT_ACCOUNT else account.name
            region = account.settings.region or found.region
            return _Host(account.provider, own, region, model, None)
        return _Host(found.provider, None, found.region, model, found.assumption and _FROM_MODEL)


def _http_status(text: str | None) -> int | None:
    return int(text) if text and len(text) == 3 and text.isdecimal() else None


def _duration(ms: Decimal | int | None, start_ms: int | None, end_ms: int | None) -> int | None:
    if ms is None and start_ms and end_ms:
        ms = end_ms - start_ms
    return int(ms) if ms and 0 < ms < DAY_MS else None


def _record_id(form: LogFormat, row: LogRow, user: str | None, occurrences: Counter[str]) -> str:
    """The id leaves out what a corrected file may change, so that the call is then corrected."""
    own_id = row.id or short_name(row.response_id)
    if own_id and form.client != OWN_LOG.client:  # A spreadsheet may drop the seconds of a time.
        content = digest(f"{form.client} {own_id}".encode(errors="replace"))
        return timed_id(content, row.time and row.time - row.time % MINUTE_MS)
    if (response_id := short_name(row.response_id)) and looks_random(response_id):
        return digest(f"{form.client} {response_id}".encode(errors="replace"))
    # Any other id may repeat: two logs may number their rows, and a request may make many calls.
    counts = row.input_tokens, row.output_tokens
    # A time without seconds is not that of the call at second 0. Those are matched on evidence.
    known_by = form.client, own_id or user, row.time, row.lacks_seconds, row.model, counts
    content = digest(ascii(known_by).encode())
    return timed_id(numbered(content, Repeats(occurrences).number(content, row.time)), row.time)
