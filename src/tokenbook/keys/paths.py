"""Matches a request's path against the routes that the format specs open to virtual keys."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from tokenbook.providers.registry import PATH_SEGMENTS
from tokenbook.wire.routes import APIS
from tokenbook.wire.spec import ID, Grant

# What may come before an API's own path: a version, a project and location, or a deployment.
_ROOT = (
    rf"(/(v\d\w*|api|{'|'.join(PATH_SEGMENTS)}))*"
    rf"(/projects/{ID}/locations/{ID})?(/publishers/{ID})?"
    rf"(/deployments/(?P<deployment>{ID})|/endpoints/openapi)?"
)
_ROUTES = [route for spec in APIS for route in spec.key_routes]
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
    for route in _ROUTES:
        if method in route.methods.split() and (
            match := re.fullmatch(f"{_ROOT}(?:{route.path})", path)
        ):
            models = match["deployment"], match.groupdict().get("model")
            return EndpointAccess(route.grant, route.runs_model, tuple(filter(None, models)))
    return None
