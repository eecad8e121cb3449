"""Works out from an httpx client's transport where its requests must be metered."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

# The libraries whose own transports either send through httpcore or send nothing.
_KNOWN_PACKAGES = ("httpx", "httpx2", "respx", "starlette", "unittest")
_STOCK_METHODS = {
    ("HTTPTransport.handle_request", "ConnectionPool.handle_request"),
    ("AsyncHTTPTransport.handle_async_request", "AsyncConnectionPool.handle_async_request"),
}
_MAX_DEPTH = 5


def is_direct(transport: Any, method: str) -> bool:
    """Whether this is the stock transport, with nothing in place of it or of its pool."""
    try:
        own = getattr(transport, method).__code__.co_qualname
        pooled = getattr(transport._pool, method).__code__.co_qualname
    except AttributeError:
        return False
    return (own, pooled) in _STOCK_METHODS and type(transport).__module__ in _KNOWN_PACKAGES


def sends_unseen(httpx: ModuleType, transport: Any, aiohttp_meters: bool, depth: int = 0) -> bool:
    """Whether the transport may send the request by some means that has no hook of its own.

    One that wraps other transports, as caches, tracers and retry libraries do, is taken to send
    only through those.
    """
    if inner := list(_inner_transports(httpx, transport)) if depth < _MAX_DEPTH else []:
        return any(sends_unseen(httpx, each, aiohttp_meters, depth + 1) for each in inner)
    for kind in type(transport).__mro__:
        if "aiohttp" in kind.__name__.lower():
            return not aiohttp_meters
        if kind.__module__.partition(".")[0] in _KNOWN_PACKAGES and "Base" not in kind.__name__:
            return False
    return True


def _inner_transports(httpx: ModuleType, transport: Any) -> Iterator[Any]:
    for value in list(getattr(transport, "__dict__", {}).values()):
        for item in value[:8] if type(value) in (list, tuple) else (value,):
            if isinstance(item, (httpx.Client, httpx.AsyncClient)):
                yield item._transport
            elif isinstance(item, (httpx.BaseTransport, httpx.AsyncBaseTransport)):
                yield item
