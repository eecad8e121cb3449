"""A book of account for LLM spend."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenbook import translate
    from tokenbook.capture.importers.meter import meter
    from tokenbook.capture.tracker.chat_client import async_http_client, http_client
    from tokenbook.capture.tracker.record import record
    from tokenbook.capture.tracker.spent import Spent
    from tokenbook.capture.tracker.switch import track, untrack
    from tokenbook.capture.tracker.tagging import TagMiddleware, tags
    from tokenbook.core.call import Call, Charge
    from tokenbook.core.errors import TokenbookError
    from tokenbook.views.python_report import report
    from tokenbook.views.savings_python import savings

# fmt: off
__all__ = [
    "Call", "Charge", "Spent", "TagMiddleware", "TokenbookError", "async_http_client",
    "http_client", "meter", "record", "report", "savings", "tags", "track", "translate", "untrack",
]
# fmt: on

# Loaded on first use, so that a program pays only for the parts that it needs.
_HOMES = {
    "Call": "core.call",
    "Charge": "core.call",
    "Spent": "capture.tracker.spent",
    "TagMiddleware": "capture.tracker.tagging",
    "TokenbookError": "core.errors",
    "async_http_client": "capture.tracker.chat_client",
    "http_client": "capture.tracker.chat_client",
    "meter": "capture.importers.meter",
    "record": "capture.tracker.record",
    "report": "views.python_report",
    "savings": "views.savings_python",
    "tags": "capture.tracker.tagging",
    "track": "capture.tracker.switch",
    "untrack": "capture.tracker.switch",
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
