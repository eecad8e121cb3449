"""Prices a reply that comes with no request: a line of a log, or an object from an SDK."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Account, ProviderSettings
from tokenbook.metering.finished import FinishedCall, digest, meter_finished, timed_id
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.call import DEFAULT_ACCOUNT, Call
from tokenbook.model.errors import InputError, suggest
from tokenbook.model.periods import parse_call_time_ms
from tokenbook.model.usage import SETTLED
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.lookup import PriceMatch
from tokenbook.providers.registry import PROVIDERS, provider_named
from tokenbook.wire.batches import BATCH, BatchContents, batch_contents
from tokenbook.wire.decoding import LazyObject, short_name
from tokenbook.wire.recognition import (
    find_cache_count,
    find_framework_count,
    identify_provider,
    incomplete_reason,
    recognize_response,
    spec_at,
    unwrap_response,
)
from tokenbook.wire.request import RequestFields, parse_page_count
from tokenbook.wire.routes import Endpoint
from tokenbook.wire.spec import ApiSpec
from tokenbook.wire.usage_reader import NestedResult, UsageResult

_NO_WINDOW = "a background reply does not name its completion window, so the soonest is taken"


class UnknownResponse(InputError):
    """It has the shape of no reply."""


class Overrides(msgspec.Struct, frozen=True):
    """What the user says that a reply cannot. A model that the reply names is not replaced."""

    provider: str | None = None
    model: str | None = None
    batch: bool = False
    pages: int | None = None


class CallContext(msgspec.Struct, frozen=True, gc=False):
    """What a door knows of one reply."""

    # Makes a digest that stands for a reply with no id of its own.
    name: Callable[[], str]
    tags: Tags = UNTAGGED
    # Must answer to lower-case names.
    headers: Mapping[str, str] = {}
    # The first outranks the reply's own timestamp; the second stands in where it has none.
    time_ms: int | None = None
    fallback_ms: int | None = None


class ResponseOnlyMeter:
    def __init__(self, book: PriceBook, source: str, told: Overrides, option: str) -> None:
        """`option` is how the user passes one, with {} for its name. Raises for a wrong one."""
        self._book, self._source, self._told, self._option = book, source, told, option.format
        self._accounts = {account.path_name: account for account in book.settings.accounts()}
        self._model = short_name(told.model)
        self._request = RequestFields(
            pages=None if told.pages is None else parse_page_count(told.pages)
        )
        self._account = self._account_named(told.provider) if told.provider else None

        @lru_cache(maxsize=256)
        def offers(provider: str, account: str, model: str) -> list[PriceMatch]:
            return book.lookup.offers(provider, account, None, model)

        @lru_cache(maxsize=256)
        def is_listed(model: str) -> bool:
            found = (book.lookup.offers(name, DEFAULT_ACCOUNT, None, model) for name in PROVIDERS)
            return not all(each.card.configured for offers in found for each in offers)

        self._offers, self._is_listed = offers, is_listed

    def records(self, given: LazyObject, occasion: CallContext) -> list[Call]:
        """Raises InputError for what it cannot know, and one of BAD_JSON for a damaged reply."""
        reply = unwrap_response(given)
        if spec := recognize_response(reply):
            return [self.record(spec, reply, occasion)]
        if held := batch_contents(reply):
            return self._batch_records(held, reply, occasion)
        raise UnknownResponse("this is not a reply of any API that tokenbook reads")

    def record(self, spec: ApiSpec, reply: LazyObject, occasion: CallContext) -> Call:
        account = self.account_of(spec, reply)
        form = spec.name, reply.text("model")
        spec = spec_at(spec, account.provider.name)
        if spec.model_is_in_url and not self._model:
            reason = f"{spec.maker.capitalize()}'s price follows the model id that was asked for"
            raise self._ask("model", reason)
        if spec.needs_page_count and not self._request.pages:
            raise self._ask(
                "pages", "this is billed by the page, and the reply does not count them"
            )
        endpoint = Endpoint(spec, spec.recognition.path, spec.reader, model=self._model)
        meter = ResponseMeter(self._book, account.provider, endpoint, self._request)
        reading = self._as_told(meter.read_whole(200, occasion.headers, reply.json))
        if reading.usage_status in ("final", "missing") and (why := incomplete_reason(spec, reply)):
            if not reading.response_id:
                raise InputError(f"{why}, and has no id to join it to the rest")
            status = "partial" if reading.usage_status == "final" else reading.usage_status
            reading = replace(reading, usage_status=status, note=why)
        if reply.raw("background") == b"true" and account.provider.quirks.has_completion_windows:
            reading = replace(reading, assumption=reading.assumption or _NO_WINDOW)
        created_ms = parse_call_time_ms(reading.created)
        if account.provider.unique_id(reading.response_id, is_live=self._source != "import"):
            content = form, reading.usage_status, reading.raw_usage, reading.finish_reason
            content_id = self._name(account, reading.response_id, content)
        else:
            content_id = occasion.name()
        call = self._finished_call(account, meter, occasion, created_ms)
        call.id, call.usage = timed_id(content_id, created_ms), reading
        # A response that is given again as a batch result replaces its standard-tier record.
        call.rank = int(self._told.batch)
        (record,) = meter_finished(self._book, call)
        if not reply.has("choices", "object", "type"):
            reject_framework_usage(record, reply.inner("usage"))
        return record

    def account_of(self, spec: ApiSpec, reply: LazyObject) -> Account:
        model = (reply.text("model") or self._model or "").lower()
        host = identify_provider(spec, reply, model, partial(self._has_own_price, model))
        if account := self._account:
            self._check_host(account, spec, host, model)
            return account
        if host:
            return self._accounts[host]
        if not model:
            raise self._ask("model", "the reply does not name its model")
        raise self._ask("provider", f"several hosts could have sent this reply from {model[:60]!r}")

    def _check_host(self, account: Account, spec: ApiSpec, host: str | None, model: str) -> None:
        """A file can hold several providers' replies, and one filed twice would count twice."""
        told = account.provider
        if not told.is_built_in or told.name == host:
            return
        if spec.hosts:
            is_plausible = told.name in spec.hosts
        else:
            is_plausible = (
                not (host and self._offers(host, DEFAULT_ACCOUNT, model))
                or bool(self._offers(told.name, account.name, model))
                or "*" in told.resells
                or host in told.resells
            )
        if not is_plausible:
            raise InputError(f"this reply is from {host or spec.hosts[0]}, not from {told.name}")

    def _batch_records(
        self, held: BatchContents, line: LazyObject, occasion: CallContext
    ) -> list[Call]:
        if held.response is None:
            if held.path:
                raise InputError("this is a batch job without its results; give those instead")
            return []  # It failed, and is not billed.
        first = LazyObject(held.response)
        spec = recognize_response(first)
        if spec is None:
            raise InputError("this batch result is not a reply of any API that tokenbook reads")
        account = self.account_of(spec, first)
        # A result with no id of its own is named after its path.
        has_id = first.has("id", "responseId") or line.has("id")
        path = held.path or ("" if has_id else occasion.name())
        endpoint = Endpoint(BATCH, path, held.reader)
        meter = ResponseMeter(self._book, account.provider, endpoint, self._request)
        meter.read_whole(200, occasion.headers, line.json)
        parts = meter.reader.usage_reader.nested if meter.reader else None
        if not parts:
            raise InputError("this is not a line of any provider's batch results")
        parts[:] = [
            part if part.api == "batch" else NestedResult(part.api, self._as_told(part.result))
            for part in parts
        ]
        records = meter_finished(self._book, self._finished_call(account, meter, occasion))
        return [replace(each, id=self._result_id(account, each), endpoint="") for each in records]

    def _result_id(self, account: Account, result: Call) -> str:
        if result.usage_status == SETTLED or not result.response_id:
            return result.id
        return self._name(account, result.response_id, (result.api, result.raw_usage_json))

    def _as_told(self, reading: UsageResult) -> UsageResult:
        model = reading.model or self._model
        if not model:
            raise self._ask("model", "the reply does not name its model")
        return replace(reading, model=model, tier="batch" if self._told.batch else reading.tier)

    def _finished_call(
        self,
        account: Account,
        meter: ResponseMeter,
        occasion: CallContext,
        created_ms: int | None = None,
    ) -> FinishedCall:
        """Describe a call that has no record of its own until its id and usage are set."""
        meter.trusts_reply_time = occasion.time_ms is None
        time_ms = occasion.time_ms or created_ms or occasion.fallback_ms
        call = FinishedCall("", self._source, meter, None, time_ms, occasion.tags)
        # The account is unknown unless the user names one.
        call.account = None if account.name == DEFAULT_ACCOUNT else account.name
        call.region, call.may_be_regional = account.settings.region, True
        return call

    def _name(self, account: Account, reply_id: str | None, said: object) -> str:
        """The merge finds a reply that has an id; this need only differ for another record."""
        # Options are left out, so that a file imported again under others corrects its calls.
        told = None if self._source == "import" else (account.path_name, self._told.pages)
        return digest(repr((self._source, told, reply_id, said)).encode())

    def _account_named(self, given: str) -> Account:
        name = str(given).strip()
        if account := self._accounts.get(name) or self._accounts.get(name.lower()):
            return account
        # Other hosts go by their host name, or by the name that their prices are under.
        if "." not in name and all(entry.provider != name for entry in self._book.settings.prices):
            raise InputError(f"{name[:60]!r} is not a provider. {suggest(name, self._accounts)}")
        return Account(name, provider_named(name), DEFAULT_ACCOUNT, None, ProviderSettings())

    def _has_own_price(self, model: str, provider: str) -> bool:
        offers = self._offers(provider, DEFAULT_ACCOUNT, model)
        own = [each for each in offers if each.card.configured]
        if len(own) < len(offers) or not all(each.is_for_any_provider for each in own):
            return bool(own)
        # A price for any provider says nothing of a model that another is known to sell.
        return bool(own) and not self._is_listed(model)

    def _ask(self, option: str, reason: str) -> InputError:
        return InputError(f"{reason}; pass {self._option(option)}")


def reject_framework_usage(call: Call, usage: LazyObject) -> None:
    """Frameworks copy counts under names of their own, which would pass for fresh input."""
    is_uncached = call.cache_read_tokens == call.cache_write_tokens == 0
    if name := find_framework_count(usage) or (find_cache_count(usage) if is_uncached else None):
        raise InputError(f"{name[:40]!r} is no provider's own count; pass the provider's response")
