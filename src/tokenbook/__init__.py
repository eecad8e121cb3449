"""A book of account for LLM spend."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenbook import translate
    from tokenbook.importers.exchanges import meter
    from tokenbook.model.call import Call, Charge
    from tokenbook.model.errors import TokenbookError
    from tokenbook.sdk.chat_client import async_http_client, http_client
    from tokenbook.sdk.instrument import track, untrack
    from tokenbook.sdk.queries import report, savings
    from tokenbook.sdk.record import record
    from tokenbook.sdk.scope_cost import ScopeCost
    from tokenbook.sdk.tagging import TagMiddleware, tags

# fmt: off
__all__ = [
    "Call", "Charge", "ScopeCost", "TagMiddleware", "TokenbookError", "async_http_client",
    "http_client", "meter", "record", "report", "savings", "tags", "track", "translate", "untrack",
]
# fmt: on

# Loaded on first use, so that a program pays only for the parts that it needs.
_HOMES = {
    "Call": "model.call",
    "Charge": "model.call",
    "ScopeCost": "sdk.scope_cost",
    "TagMiddleware": "sdk.tagging",
    "TokenbookError": "model.errors",
    "async_http_client": "sdk.chat_client",
    "http_client": "sdk.chat_client",
    "meter": "importers.exchanges",
    "record": "sdk.record",
    "report": "sdk.queries",
    "savings": "sdk.queries",
    "tags": "sdk.tagging",
    "track": "sdk.instrument",
    "untrack": "sdk.instrument",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "translate":
            return import_module("tokenbook.translate")
        if name not in _HOMES:
            raise AttributeError(f"module 'tokenbook' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"tokenbook.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
