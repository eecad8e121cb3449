"""Defines `ApiSpec`, which holds everything that tokenbook knows about one API."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.prefixes import MIN_PROMPT_BYTES
from tokenbook.model.usage import STORED, RequestBounds, UsageBound
from tokenbook.providers.profile import Grant
from tokenbook.providers.registry import DEFAULT_PROVIDER
from tokenbook.wire.body import RequestBody
from tokenbook.wire.bounds import UnsentRequest, token_bounds
from tokenbook.wire.decoding import LazyObject, dig
from tokenbook.wire.output_cap import COMMON_OUTPUT, OutputSettings
from tokenbook.wire.request import PromptLayout, RequestFields, read_form_or_json, read_request
from tokenbook.wire.sockets import SocketProtocol
from tokenbook.wire.usage_reader import UsageReader

# Parts of path patterns. A group named `model` captures the model.
ID = r"[^/:]+"
MODEL_PATH = r"/(?:models|tunedModels|endpoints)/(?P<model>[^/]+)"
ANY_METHOD = "GET HEAD POST PUT PATCH DELETE"
# Takes the place of the HTTP method for a WebSocket.
WEBSOCKET = "WEBSOCKET"
_MAX_FALLBACKS = 16

# A spec's test of a JSON object returns True or False, or one of these if an object from another
# API could look the same. The highest answer wins.
LIKELY, POSSIBLE = 0.6, 0.3
# An `incomplete_reason` that several formats share.
STREAM_PIECE = "with no finish reason, this is a piece of a stream"

# The grant that a request field needs, or a function of the field's value and its parent object.
ReferenceRule = Grant | Callable[[Any, dict[str, Any]], Grant | None]
# Given a provider's name, says whether the user has priced a response's model there.
PriceTest = Callable[[str], bool]


def stored_if_named_by_id(value: Any, parent: dict[str, Any]) -> Grant | None:
    """A reference rule for a field that holds either its content or the id of stored content."""
    return "stored" if type(value) is dict and value.get("id") else None


class MeteredRoute(msgspec.Struct, frozen=True):
    """Requests that are recorded as calls. `path` must match the end of the request's path.

    A route that creates a call is also a `KeyRoute`, which runs a model.
    """

    # Separated by spaces.
    methods: str
    path: str
    # False for a request that is free itself, but shows what an earlier one cost.
    creates: bool = True
    # Set if these responses need another reader than the spec's.
    reader: type[UsageReader] | None = None
    # What a virtual key needs in order to create the call, and its pattern if that is not `path`.
    grant: Grant | None = None
    key_path: str | None = None


class SocketRoute(msgspec.Struct, frozen=True):
    """WebSockets that carry calls. `path` is searched for in the request's path."""

    path: str
    protocol: type[SocketProtocol]
    # Set where other hosts copy the protocol but bill by something that no event shows.
    only_at: tuple[str, ...] = ()


class KeyRoute(msgspec.Struct, frozen=True):
    """Requests that a virtual key may make. Any request that no spec lists is rejected.

    `path` must match the whole path after its version and project, because the path of an admin
    endpoint can be made to end like a metered one.
    """

    methods: str
    path: str
    grant: Grant | None = None
    # Whether the request must name a model that the key allows.
    runs_model: bool = False


class OwnError(msgspec.Struct, frozen=True):
    """An error that tokenbook itself answers a request with."""

    status: int
    code: str
    message: str
    param: str | None = None

    def type_name(self, names: Mapping[int, str]) -> str:
        """Look up the status, or else 400 or 500, in an API's names for errors."""
        return names.get(self.status) or names[400 if self.status < 500 else 500]


class ApiSpec(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """One API: its routes, its usage reader, its requests and what can be done with its calls.

    Specs that share a name, such as OpenAI's and Gemini's embeddings, must agree on everything that
    is looked up by a stored call's `api`: `bounds`, `prompt`, `read_details` and the capabilities.
    """

    # Stored as the `api` of its calls.
    name: str
    # None if its calls may be billed but their usage cannot be read.
    reader: type[UsageReader] | None
    # The only built-in providers that serve it, starting with its maker. Empty if many do.
    hosts: tuple[str, ...] = ()
    # If many serve it, the provider whose API they copy.
    copied_from: str = DEFAULT_PROVIDER.name

    routes: tuple[MeteredRoute, ...] = ()
    socket: SocketRoute | None = None
    # Matches related paths that no provider bills for, such as those that count tokens.
    free_paths: str | None = None
    # What a virtual key may call besides the routes that create calls.
    key_routes: tuple[KeyRoute, ...] = ()
    # The request fields that refer to files or state kept by the provider, in lower case and
    # without underscores. They apply to every request, since a gateway may pass any field on.
    references: Mapping[str, ReferenceRule] = {}

    # Where a request for text has its prompt, which is hashed for `savings` and can be stored.
    prompt: PromptLayout | None = None
    # Returns the answer text in a response or a stream event. It is needed only for a shape that
    # `transcripts` does not already read.
    answer_text: Callable[[dict[str, Any]], str] | None = None
    # For an API that is billed by something only the request shows, such as characters. It is
    # given the usual fields and all the fields of the JSON body or form.
    read_details: Callable[[RequestFields, Mapping[str, Any]], RequestFields] | None = None
    # The most that a request is likely to use, which a blocking budget holds funds for.
    bounds: Callable[[UnsentRequest], list[UsageBound]] = token_bounds
    # How a request limits the text that it asks for. None if it asks for none.
    output: OutputSettings | None = COMMON_OUTPUT
    # Where a request names its end user, best first: a field of `RequestFields`, and for an object
    # the key inside it.
    user_fields: tuple[tuple[str, str | None], ...] = (("user", None), ("safety_identifier", None))
    # The service tier of all of its calls.
    tier: str | None = None

    # These recognize a response that comes without its URL, as in a log, and a usage object alone.
    match_response: Callable[[LazyObject], float] | None = None
    match_usage: Callable[[LazyObject], float] | None = None
    # The smallest response that the reader accepts, with %b where the usage object goes.
    usage_wrapper: bytes = b'{"usage":%b}'
    # The path to assume for such a response, if the reader looks at it.
    assumed_path: str = ""
    # These two are tried on every such response. One converts a stream's last event or an SDK's
    # dump to a response, and returns anything else as it is. The other returns why the counts are
    # not all that was billed, where the reader cannot see that.
    unwrap: Callable[[LazyObject], LazyObject] | None = None
    incomplete_reason: Callable[[LazyObject], str | None] | None = None

    # One of a maker's specs sets these two for all of them. The first chooses the provider of a
    # response where `hosts` and the providers' signatures do not. The string is the model.
    choose_provider: Callable[[LazyObject, str, PriceTest], str | None] | None = None
    # Builds an error body that the maker's SDKs can read. See `Provider.error_shape`.
    build_error: Callable[[OwnError], dict[str, object]] | None = None

    # A stream reports usage only if the request sets `stream_options.include_usage`.
    needs_usage_requested: bool = False
    # The model that decides the price is the one in the URL, whatever the response says.
    model_is_in_url: bool = False
    # It is billed by the page, and only the request shows how many there are.
    needs_page_count: bool = False
    # The name of another API whose responses it passes on unchanged.
    wraps: str | None = None
    # Its Python SDK sends JSON with spaces, which matters for hashing an imported prompt.
    sends_spaced_json: bool = False
    # Many hosts copy it, so a generated SDK's call to an unknown host is assumed to be an LLM call.
    is_widely_copied: bool = False

    # It runs embedding or image models too, so a call with no output is not an empty answer.
    runs_any_model: bool = False
    # Its calls can move to a batch or flex tier, at a provider that sells one.
    can_be_deferred: bool = False
    # Its calls are unlike calls for text, so `explain` does not add their numbers together.
    is_separate_work: bool = False
    # Its calls are billed for their input tokens alone.
    has_only_input: bool = False
    # Its calls pay for keeping a prompt cache.
    is_cache_storage: bool = False
    # How to cache a prefix and how to stop, if it is not the way of the model's own API.
    cache_advice: str | None = None
    unread_write_advice: str | None = None

    @property
    def maker(self) -> str:
        """The provider that defined it, which is assumed where several share an address."""
        return self.hosts[0] if self.hosts else self.copied_from

    @property
    def generates_text(self) -> bool:
        """Whether `savings` looks at its calls' caching, their output and their model."""
        return self.prompt is not None

    def read_request(self, body: bytes, read: RequestBody | None = None) -> RequestFields:
        """Read what metering needs from an uncompressed body. `read` has any work done on it."""
        if self.read_details:
            return self.request_from_dict(read_form_or_json(body))
        if self.prompt and len(body) >= MIN_PROMPT_BYTES:
            return self.prompt.read_request(read or RequestBody(body))
        return read_request(body)

    def request_from_dict(self, fields: Mapping[str, Any]) -> RequestFields:
        """Like `read_request`, for a body that is already decoded. The prompt is not kept."""
        request = RequestFields.from_dict(fields)
        return self.read_details(request, fields) if self.read_details else request

    def user_of(self, request: RequestFields) -> str | None:
        """Return the end user that a request's body names."""
        for field, key in self.user_fields:
            if value := getattr(request, field):
                value = dig(value, key) if key else value
                if value and type(value) in (str, int):
                    return str(value)
        return None

    def request_bounds(self, request: UnsentRequest) -> RequestBounds:
        """Return the most that a request can use."""
        fields, output, bounds = request.fields, request.output, self.bounds(request)
        has_others = output and (fields.models or fields.fallbacks)
        fallbacks = self._fallback_bounds(request, bounds) if has_others else {}
        stored = None
        for bound in bounds:
            if STORED in bound.kinds and not bound.model:
                stored = request.stored
        tier = self.tier or fields.tier
        return RequestBounds(bounds, tier, request.options.region, output, fallbacks, stored)

    def _fallback_bounds(
        self, request: UnsentRequest, first: list[UsageBound]
    ) -> dict[str, Sequence[UsageBound]]:
        model, names = request.model_name, [name for name, _ in request.fields.fallback_models]
        # The provider chooses the fallback, which is assumed to cost no more than the first model.
        if request.fields.fallbacks == "default" and model:
            names.append(model)
        # A model in `fallbacks` takes over from one that refused, which is billed for its input.
        spent = [bound for bound in first if request.fields.fallbacks and not bound.is_output]
        spent = [replace(bound, model=model) for bound in spent]
        # No provider takes more. A model without bounds cannot be priced, so the call is rejected.
        return {
            name: [*self.bounds(replace(request, model_name=name)), *spent]
            if number < _MAX_FALLBACKS
            else []
            for number, name in enumerate(names)
        }
