"""Checks one request against its key: the account, the endpoint, the models and stored state."""

import json
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

from tokenbook.config.settings import Account
from tokenbook.keys.key import VirtualKey
from tokenbook.keys.paths import EndpointAccess, endpoint_access, plain_path
from tokenbook.keys.resource_refs import ReferencedResources, references_in_form, references_in_json
from tokenbook.model.errors import Rejection
from tokenbook.wire.routes import endpoint_for
from tokenbook.wire.spec import WEBSOCKET, Grant

MAX_PATH_LENGTH = 2048
# Others can change the method or the project, hide the usage, or join someone else's session.
_FOR_INFERENCE = {"alt", "$alt", "api-version", "beta", "model", "deployment", "intent"}
_is_for_lists = re.compile(
    r"limit|order|after(_id)?|before(_id)?|page_?([sS]ize|[tT]oken)?|purpose|filter|force|stream"
    r"|include(\[\]|_\w+)?|starting_after|last_event_id|variant|upload(_id|_protocol|Type)"
    r"|update_?[mM]ask|metadata\[.*\]"
).fullmatch
_PROJECT = re.compile(r"/projects/([^/]+)/")


class RequestAuthorizer:
    """Each step raises Denied. `is_confined` is False for a caller on its own provider key."""

    def __init__(self, key: VirtualKey, account: Account, is_confined: bool) -> None:
        self._key, self._account, self._is_confined = key, account, is_confined
        self._reach = EndpointAccess(None, False, ())
        if not key.allows_account(account.path_name):
            allowed = ", ".join(key.providers)
            raise self._refusal(f"may not use {account.path_name}. It is for {allowed}")

    @property
    def reads_body(self) -> bool:
        if self._is_confined:
            return self._reach.grant != "files"
        return self._reach.runs_model

    def check_url(self, method: str, path_and_query: str) -> None:
        """`method` is SOCKET for a WebSocket."""
        if not (self._is_confined or self._key.models):
            return
        raw_path, _, query = path_and_query.partition("?")
        path = plain_path(raw_path) if len(raw_path) <= MAX_PATH_LENGTH else None
        if path is None:
            raise self._refusal("takes only a plain path, with no dot segments or escapes")
        reach = self._reach_of(method, path)
        parameters = parse_qsl(query.replace(";", "&"), keep_blank_values=True) if query else []
        if self._is_confined:
            self._require(reach.grant, "this endpoint")
            self._check_terms(path, [name for name, _ in parameters], reach)
        asked = [value for name, value in parameters if name in ("model", "deployment")]
        self._check_models([*reach.models, *asked])
        # Only a socket takes its model from the query.
        self._reach = reach._replace(
            models=(*reach.models, *(asked if method == WEBSOCKET else ()))
        )
        if method == WEBSOCKET and reach.runs_model:
            self._check_model_is_named(False)

    def check_body(self, body: bytes, form_type: str | None) -> None:
        """`body` is not compressed. It is JSON, unless the content type of a form is given."""
        found = ReferencedResources()
        if body:
            found = references_in_form(body, form_type) if form_type else references_in_json(body)
        self._check_mentions(found)
        if not self._reach.runs_model:
            return
        is_from_file = "files" in found.grants and found.grants["files"].startswith("input_file")
        if self._reach.grant == "batches" and (is_from_file or not found.lists_requests):
            if self._key.models:
                raise self._refusal("is for some models only, which a batch's file may not keep to")
            for grant in ("files", "stored") if self._is_confined else ():
                self._require(grant, "a batch from a file, whose requests cannot be checked,")
        self._check_model_is_named(found.names_its_model)

    def check_message(self, message: bytes) -> None:
        """One that a caller sends on a WebSocket."""
        if not (self._is_confined or self._key.models):
            return
        self._check_mentions(references_in_json(message))
        # The meter looks for these very bytes, so another spelling would be a call with no row.
        may_hide_it = b"\\u00" in message and b'"response.create"' not in message
        if may_hide_it and json.loads(message).get("type") == "response.create":
            raise self._refusal("takes a message's type only with no escapes in it")

    def _reach_of(self, method: str, path: str) -> EndpointAccess:
        reach = endpoint_access(method, path)
        endpoint = endpoint_for(self._account.provider.name, method, path)
        if not self._is_confined:
            runs_model = method == WEBSOCKET or bool(endpoint and endpoint.creates)
            named = (endpoint.model,) if endpoint and endpoint.model else ()
            return reach or EndpointAccess(None, runs_model, named)
        # Spend that the meter cannot read would not be counted against anyone.
        if reach is None or (endpoint and endpoint.reader is None):
            raise self._refusal("is for metered inference endpoints, and this is not one")
        return reach

    def _check_terms(self, path: str, parameters: list[str], reach: EndpointAccess) -> None:
        for name in parameters:
            if name not in _FOR_INFERENCE and (reach.runs_model or not _is_for_lists(name)):
                raise self._refusal(f"does not take the query parameter {name[:24]!r}")
        project, projects = _PROJECT.search(path), self._account.settings.projects
        if project and projects and project[1] not in projects:
            raise self._refusal(f"may use only these projects: {', '.join(projects)}")

    def _check_mentions(self, found: ReferencedResources) -> None:
        self._check_models(found.models)
        for grant, field in found.grants.items() if self._is_confined else ():
            self._require(grant, f"`{field}`, which reads what the provider keeps,")

    def _check_models(self, models: Iterable[str]) -> None:
        for model in models if self._key.models else ():
            if len(model) > MAX_PATH_LENGTH or not self._key.allows_model(model):
                allowed = ", ".join(self._key.models)
                raise self._refusal(f"may not use the model {model[:100]!r}. It is for {allowed}")

    def _check_model_is_named(self, is_in_body: bool) -> None:
        if self._key.models and not (is_in_body or self._reach.models):
            raise self._refusal("is for some models only, and this request names none")

    def _require(self, grant: Grant | None, what: str) -> None:
        if grant and grant not in self._key.grants:
            raise self._refusal(f"lacks a grant: {what} needs a key made with `--grant {grant}`")

    def _refusal(self, why: str) -> Rejection:
        return Rejection(403, "key_not_allowed", f"the key {self._key.name} {why}.")
