"""Checks a request against its virtual key: the account, endpoint, models and stored data."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from tokenbook.config.settings import Account
from tokenbook.keys.key import VirtualKey
from tokenbook.keys.resource_refs import ReferencedResources, references_in_form, references_in_json
from tokenbook.model.errors import Rejection
from tokenbook.providers.profile import Grant
from tokenbook.providers.registry import PATH_SEGMENTS
from tokenbook.wire.body import RequestBody
from tokenbook.wire.routes import KEY_ROUTES, endpoint_for
from tokenbook.wire.spec import ID, WEBSOCKET

# What may come before an API's own path: a version, a project and location, or a deployment.
_ROOT = (
    rf"(/(v\d\w*|api|{'|'.join(PATH_SEGMENTS)}))*"
    rf"(/projects/{ID}/locations/{ID})?(/publishers/{ID})?"
    rf"(/deployments/(?P<deployment>{ID})|/endpoints/openapi)?"
)
_is_plain = re.compile(r"(/(?!\.+(/|$))[\w.:@~=+,-]+)+", re.ASCII).fullmatch
_MODEL_ARN = re.compile(r"^/model/arn(:|%3[Aa])[^/]+")
_ESCAPED_SYMBOLS = re.compile(r"%(3A|40)", re.IGNORECASE)


class EndpointAccess(NamedTuple):
    """The grant that an endpoint needs, whether it runs a model, and the models in its path."""

    grant: Grant | None
    runs_model: bool
    models: tuple[str, ...]


@lru_cache(maxsize=1024)
def plain_path(raw_path: str) -> str | None:
    """Decode a path. None if it is ambiguous: it has dot segments, or double or escaped slashes."""
    path = _MODEL_ARN.sub(lambda arn: unquote(arn[0]), raw_path)
    path = _ESCAPED_SYMBOLS.sub(lambda symbol: unquote(symbol[0]), path)
    if path.startswith("//ws/"):  # As Google's SDKs write it.
        path = path[1:]
    return path if _is_plain(path) else None


@lru_cache(maxsize=1024)
def endpoint_access(method: str, path: str) -> EndpointAccess | None:
    """Return what a key needs for this request, or None if no key may make it."""
    for route in KEY_ROUTES:
        has_method = method in route.methods.split()
        if has_method and (match := re.fullmatch(f"{_ROOT}(?:{route.path})", path)):
            models = match["deployment"], match.groupdict().get("model")
            return EndpointAccess(route.grant, route.runs_model, tuple(filter(None, models)))
    return None


MAX_PATH_LENGTH = 2048
# Other parameters can change the method or project, hide the usage, or join another's session.
_INFERENCE_PARAMETERS = {"alt", "$alt", "api-version", "beta", "model", "deployment", "intent"}
_is_list_parameter = re.compile(
    r"limit|order|after(_id)?|before(_id)?|page_?([sS]ize|[tT]oken)?|purpose|filter|force|stream"
    r"|include(\[\]|_\w+)?|starting_after|last_event_id|variant|upload(_id|_protocol|Type)"
    r"|update_?[mM]ask|metadata\[.*\]"
).fullmatch
_PROJECT = re.compile(r"/projects/([^/]+)/")


class RequestAuthorizer:
    """Checks one request, part by part. Each check raises Rejection.

    A request is confined if the server's provider key is used on the caller's behalf. With the
    caller's own provider key, only the account and the models are checked.
    """

    def __init__(self, key: VirtualKey, account: Account, is_confined: bool) -> None:
        self._key, self._account, self._is_confined = key, account, is_confined
        self._access = EndpointAccess(None, False, ())
        if not key.allows_account(account.path_name):
            allowed = ", ".join(key.providers)
            raise self._rejection(f"may not use {account.path_name}. It is for {allowed}")

    @property
    def reads_body(self) -> bool:
        if self._is_confined:
            return self._access.grant != "files"
        return self._access.runs_model

    def check_url(self, method: str, path_and_query: str) -> None:
        """`method` is WEBSOCKET for a WebSocket."""
        if not (self._is_confined or self._key.models):
            return
        raw_path, _, query = path_and_query.partition("?")
        path = plain_path(raw_path) if len(raw_path) <= MAX_PATH_LENGTH else None
        if path is None:
            raise self._rejection("accepts only a plain path, with no dot segments or escapes")
        access = self._find_access(method, path)
        parameters = parse_qsl(query.replace(";", "&"), keep_blank_values=True) if query else []
        if self._is_confined:
            self._require(access.grant, "this endpoint")
            self._check_query_and_project(path, [name for name, _ in parameters], access)
        query_models = [value for name, value in parameters if name in ("model", "deployment")]
        self._check_models([*access.models, *query_models])
        self._access = access
        if method == WEBSOCKET:  # Only a socket takes its model from the query.
            self._access = access._replace(models=(*access.models, *query_models))
            if access.runs_model:
                self._check_model_is_named(False)

    def check_body(self, body: RequestBody, form_type: str | None) -> None:
        """The body is JSON, unless `form_type` gives a form's content type."""
        if not body.content:
            refs = ReferencedResources()
        elif form_type:
            refs = references_in_form(body.content, form_type)
        else:
            refs = references_in_json(body.outline.json)
        self._check_references(refs)
        if not self._access.runs_model:
            return
        is_from_file = refs.grants.get("files", "").startswith("input_file")
        if self._access.grant == "batches" and (is_from_file or not refs.lists_requests):
            if self._key.models:
                reason = "is for some models only, and a batch's file could use others"
                raise self._rejection(reason)
            for grant in ("files", "stored") if self._is_confined else ():
                self._require(grant, "a batch from a file, whose requests cannot be checked,")
        self._check_model_is_named(refs.names_its_model)

    def check_message(self, message: bytes) -> None:
        """Check a message that the caller sends on a WebSocket."""
        if not (self._is_confined or self._key.models):
            return
        self._check_references(references_in_json(RequestBody(message).outline.json))
        # The meter looks for these exact bytes, so an escaped spelling would hide a call from it.
        may_be_escaped = b"\\u00" in message and b'"response.create"' not in message
        if may_be_escaped and json.loads(message).get("type") == "response.create":
            raise self._rejection("does not accept escapes in a message's type")

    def _find_access(self, method: str, path: str) -> EndpointAccess:
        access = endpoint_access(method, path)
        endpoint = endpoint_for(self._account.provider.name, method, path)
        if not self._is_confined:
            runs_model = method == WEBSOCKET or bool(endpoint and endpoint.creates)
            named = (endpoint.model,) if endpoint and endpoint.model else ()
            return access or EndpointAccess(None, runs_model, named)
        # Spend that the meter cannot read would not be counted against anyone.
        if access is None or (endpoint and endpoint.reader is None):
            raise self._rejection("is for metered inference endpoints, and this is not one")
        return access

    def _check_query_and_project(self, path: str, names: list[str], access: EndpointAccess) -> None:
        for name in names:
            is_for_listing = not access.runs_model and _is_list_parameter(name)
            if not (name in _INFERENCE_PARAMETERS or is_for_listing):
                raise self._rejection(f"does not accept the query parameter {name[:24]!r}")
        project, projects = _PROJECT.search(path), self._account.settings.projects
        if project and projects and project[1] not in projects:
            raise self._rejection(f"may use only these projects: {', '.join(projects)}")

    def _check_references(self, refs: ReferencedResources) -> None:
        self._check_models(refs.models)
        for grant, field in refs.grants.items() if self._is_confined else ():
            self._require(grant, f"`{field}`, which reads data stored at the provider,")

    def _check_models(self, models: Iterable[str]) -> None:
        for model in models if self._key.models else ():
            if len(model) > MAX_PATH_LENGTH or not self._key.allows_model(model):
                allowed = ", ".join(self._key.models)
                raise self._rejection(f"may not use the model {model[:100]!r}. It is for {allowed}")

    def _check_model_is_named(self, is_in_body: bool) -> None:
        if self._key.models and not (is_in_body or self._access.models):
            raise self._rejection("is for some models only, and this request names none")

    def _require(self, grant: Grant | None, what: str) -> None:
        if grant and grant not in self._key.grants:
            raise self._rejection(f"lacks a grant: {what} needs a key made with `--grant {grant}`")

    def _rejection(self, reason: str) -> Rejection:
        return Rejection(403, "key_not_allowed", f"the key {self._key.name} {reason}.")
