"""A book of account for LLM spend."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenbook.capture.importers.meter import meter
    from tokenbook.core.call import Call, Charge
    from tokenbook.core.errors import TokenbookError

__all__ = ["Call", "Charge", "TokenbookError", "meter"]

# Loaded on first use, so that a command pays only for the parts that it needs.
_HOMES = {
    "Call": "tokenbook.core.call",
    "Charge": "tokenbook.core.call",
    "TokenbookError": "tokenbook.core.errors",
    "meter": "tokenbook.capture.importers.meter",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokenbook' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value
