"""What all agents' logs share: where they are, the base reader, and the calls read from them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from tokenbook.importers.agents.billing import CREDENTIAL_TAG, LOGIN, Decision, LogBilling
from tokenbook.importers.agents.hosts import host_named_by, likely_host
from tokenbook.metering.coding_agents import AgentCall
from tokenbook.metering.finished import FinishedCall, digest, meter_finished
from tokenbook.metering.repository import project_of
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.model.periods import parse_call_time_ms
from tokenbook.model.response_ids import is_clock_reading, looks_random
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.tariff import PricingTerms
from tokenbook.providers.registry import PROVIDERS
from tokenbook.wire.counts import MAX_COUNT
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.request import UNREAD
from tokenbook.wire.routes import Endpoint
from tokenbook.wire.usage_reader import ResponseContext, UsageReader

# Claude Code describes each sub-agent in a file like this, beside its log.
SUBAGENT_FILE_SUFFIX = ".meta.json"
# Matches a JSON field, but not text that quotes one, where the closing quote would be escaped.
_COUNT = re.compile(rb'okens?(?:Count)?"\s*:\s*(?:[1-9]|\{\s*"\w+"\s*:\s*[1-9])')
_KIND_OF_COUNT = re.compile(rb'"(?:(?:input|output|prompt|completion)_?[tT]|t)$')
_HOST_UNKNOWN = "the log does not name the host, so {} is assumed"
_REGION_UNKNOWN = "the log does not name the endpoint, so a regional one's price is assumed"


def _folders_from_env(variable: str, *defaults: Path) -> list[Path]:
    named = [part.strip() for part in os.environ.get(variable, "").split(",")]
    return [Path(part).expanduser() for part in named if part] or list(defaults)


def log_folders() -> list[Path]:
    """Return the agents' log folders that exist. Raises InputError if there are none."""
    home = Path.home()
    config = _folders_from_env("XDG_CONFIG_HOME", home / ".config")[0]
    claude = _folders_from_env("CLAUDE_CONFIG_DIR", home / ".claude", config / "claude")
    codex = _folders_from_env("CODEX_HOME", home / ".codex")
    gemini = [parent / ".gemini" / "tmp" for parent in _folders_from_env("GEMINI_CLI_HOME", home)]
    places = [folder / "projects" for folder in claude]
    places += [folder / name for folder in codex for name in ("sessions", "archived_sessions")]
    chats = [folder for projects in gemini for folder in sorted(projects.glob("*/chats"))]
    found = [folder for folder in places + chats if folder.is_dir()]
    if not found:
        searched = ", ".join(map(str, places + gemini))
        fix = "Name their folder, or set CLAUDE_CONFIG_DIR, CODEX_HOME or GEMINI_CLI_HOME."
        raise InputError(f"There are no agent logs in {searched}. {fix}")
    return found


class LoggedCall(msgspec.Struct, frozen=True, gc=False):
    """One appearance of a call in a log. Most calls appear several times, so pricing waits."""

    # Identifies the call in every appearance, in any file.
    key: str
    # Of two appearances, the one with the higher rank is kept, and then the earlier one.
    rank: int
    time_ms: int
    tags: Tags
    # None if the log does not name it.
    provider: str | None
    endpoint: Endpoint
    # The JSON that the endpoint's reader parses.
    body: bytes
    model: str | None = None
    response_id: str | None = None
    request_id: str | None = None
    tier: str | None = None
    # Set if the counts are only a lower bound.
    incomplete_reason: str | None = None
    # Tells this response from others with its id; see `Call.variant`.
    variant: str | None = None
    # How the call was paid for, if the log shows that.
    billing: str | None = None
    # The kind of credential that the log names, such as "key" or "login".
    credential: str | None = None
    # Another session made the call, and this log has only a copy of it.
    is_inherited: bool = False

    @property
    def precedence(self) -> tuple[int, bool, int]:
        return self.rank, bool(self.billing or self.credential), -self.time_ms

    def duplicates(self, earlier: "LoggedCall") -> bool:
        """Return whether this is the same call as `earlier`, logged again under another key."""
        return (
            self.time_ms >= earlier.time_ms
            and replace(self, key=earlier.key, time_ms=earlier.time_ms) == earlier
        )

    def host(self, book: PriceBook) -> tuple[str, str | None]:
        """Return the provider, and what had to be assumed about it."""
        model, usual = self.model or "", self.endpoint.spec.maker
        if named := self.provider or host_named_by(model):
            return named, None
        likely = likely_host(model) or usual
        # The user may have priced the model under the agent's usual provider, or under any.
        if likely == usual or book.lookup.entries(usual, book.lookup.names(usual, "", model)):
            return usual, None
        return likely, _HOST_UNKNOWN.format(likely)

    def priced(self, book: PriceBook, billing: LogBilling) -> "PricedCall":
        endpoint, incomplete_reason = self.endpoint, self.incomplete_reason
        assert endpoint.reader
        host, assumption = self.host(book)
        provider, model = PROVIDERS[host], self.model
        tags, credential = self.tags, self.credential
        decision = billing.decide(
            tags.others["agent"], host, self.time_ms, self.billing, credential
        )
        if credential == LOGIN:
            tags = replace(tags, others=tags.others | {CREDENTIAL_TAG: LOGIN})
        if provider.quirks.prices_by_requested_model and (model or "").startswith("claude-"):
            model, assumption = _bedrock_id(book, model or ""), _REGION_UNKNOWN
        reader = endpoint.reader(ResponseContext(provider, endpoint.path))
        reader.response_id, reader.tier = self.response_id, self.tier
        try:
            reader.read_whole(self.body)
        except BAD_JSON:
            incomplete_reason = "the log's copy of the response is damaged"
        reader.model = model
        usage = reader.result(incomplete_reason)
        meter = ResponseMeter(provider, endpoint, UNREAD)
        meter.request_id = self.request_id
        call = FinishedCall(
            digest(self.key.encode()),
            self.time_ms,
            "import",
            tags,
            meter=meter,
            usage=replace(usage, assumption=usage.assumption or assumption)
            if assumption
            else usage,
            is_second_hand=True,
            billing=decision.billing,
            billing_proven=decision.grounds == "log",
            # A record that has found its host replaces one that an earlier version left unpriced.
            rank=self.rank + (host != endpoint.spec.maker),
            response_id=self.response_id,
            variant=self.variant,
        )
        (record,) = meter_finished(book, call)
        return PricedCall(record, self.precedence, decision)


class PricedCall(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A logged call's record, and what decides between it and a copy in another log."""

    record: Call
    precedence: tuple[int, bool, int]
    decision: Decision


class BestCalls(dict[str, LoggedCall]):
    """The appearance to keep of each call, by its key."""

    def add(self, calls: Iterable[LoggedCall]) -> None:
        for call in calls:
            known = self.get(call.key)
            if not call.is_inherited and (known is None or call.precedence > known.precedence):
                self[call.key] = call


def _bedrock_id(book: PriceBook, model: str) -> str:
    """Bedrock prices a model by the id that was requested, and its responses shorten that."""
    ids = model, f"us.anthropic.{model}", f"us.anthropic.{model}-v1:0"
    listed = (each for each in ids if book.matches(PricingTerms("bedrock"), each))
    return next(listed, model)


def meter_logged_calls(
    book: PriceBook, billing: LogBilling, calls: Iterable[LoggedCall]
) -> list[PricedCall]:
    """Price the calls. Codex logs each under two keys in a row, which are priced only once."""
    priced: list[PricedCall] = []
    last = None
    for logged in calls:
        if last and logged.response_id and logged.duplicates(last):
            call_id, same = digest(logged.key.encode()), priced[-1]
            record = replace(same.record, id=call_id, time_ms=logged.time_ms)
            priced.append(PricedCall(record, logged.precedence, same.decision))
        else:
            priced.append(logged.priced(book, billing))
        last = logged
    return priced


class UsageOnlyReader(UsageReader):
    """Base reader for a log that stores only a response's counts, under its own field names."""

    def read_whole(self, body: bytes) -> None:
        self.raw_usage, self.complete = body, True


class AgentLog(msgspec.Struct, omit_defaults=True):
    """Reads one log in order. Its fields are saved in bookmarks, so their names are fixed."""

    agent: ClassVar[str]
    decoder: ClassVar[msgspec.json.Decoder[Any]]

    tags: Tags = UNTAGGED

    def read(self, line: bytes) -> tuple[LoggedCall, ...] | None:
        """Return the calls in a line, or None if the line is not from this agent."""
        try:
            entry = decode(self.decoder, line)
        except BAD_JSON:
            return None
        try:
            return self.read_entry(entry)
        except BAD_JSON as error:
            raise InputError(f"this is not usage as {self.agent} logs it: {error}") from None

    def read_entry(self, entry: Any) -> tuple[LoggedCall, ...] | None:
        raise NotImplementedError

    def note_path(self, path: Path) -> None:
        """Take what the file's place, and the files beside it, say about its calls."""

    def begin_session(self, call: AgentCall, folder: object) -> None:
        project = project_of(folder) if isinstance(folder, str) else None
        self.tags = replace(call, project=project).tags()


def variant_of(response_id: str, makers_prefix: str, number: int, content: object) -> str | None:
    """Tell apart the `number`th call in a row with this id from all others that have it.

    An id that looks like the maker's own is trusted until it repeats. Any other may also be in
    other logs, so the call is known by its `content` too.
    """
    is_makers = response_id.startswith(makers_prefix) and not is_clock_reading(response_id)
    is_trusted = is_makers or looks_random(response_id)
    if is_trusted and number == 1:
        return None
    hashed = digest(repr(content).encode())
    # A number says that the first call with this id, which has no variant, is another one.
    return str(int(hashed[:15], 16)) if is_trusted else f"v{hashed}"


def call_key(agent: str, identifier: str | None, variant: str | None) -> str:
    return f"{agent} {identifier} {variant}" if variant else f"{agent} {identifier}"


def has_counts(text: bytes) -> bool:
    """Return whether this JSON has token counts, whatever type of entry it is."""
    # A pattern with a literal start is fast. The text before it is checked only on a match.
    return any(
        _KIND_OF_COUNT.search(text, max(found.start() - 16, 0), found.start())
        for found in _COUNT.finditer(text)
    )


def parse_log_time(timestamp: object) -> int:
    time_ms = parse_call_time_ms(timestamp)
    if time_ms is None:
        raise InputError("the call has no `timestamp` with a time zone")
    return time_ms


def token_total(*counts: object) -> int:
    """Sum the plausible counts, for ranking only. Invalid counts are reported when priced."""
    total = 0
    for count in counts:
        if type(count) is int and 0 < count <= MAX_COUNT:
            total += count
    return total
