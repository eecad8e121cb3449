"""Providers' words, made into ones that can be stored and compared."""

from functools import lru_cache
from typing import Any

from tokenbook.model.usage import STANDARD_TIER

MAX_NAME_LENGTH = 200

_TIERS = {
    "auto": None,
    "unspecified": None,
    "default": STANDARD_TIER,
    "on_demand": STANDARD_TIER,
    "provisioned_throughput": "provisioned",
}


def short_name(value: object) -> str | None:
    """A name or an id from the wire; None for an empty one."""
    return value[:MAX_NAME_LENGTH] if value and isinstance(value, str) else None


def tier_named(spelling: object) -> str | None:
    """One name for a tier, whichever way the provider spells it."""
    if not spelling or not isinstance(spelling, str):
        return None
    return _tier_spelled(spelling[:MAX_NAME_LENGTH])


@lru_cache(maxsize=256)
def _tier_spelled(spelling: str) -> str | None:
    name = spelling.lower()
    for prefix in ("service_tier_", "traffic_type_", "on_demand_"):
        name = name.removeprefix(prefix)
    return _TIERS.get(name, name)


def error_name(error: Any) -> str:
    """The kind of an error. Never its message, which can quote a key or a prompt."""
    for field in ("status", "code", "type"):
        name = error.get(field) if isinstance(error, dict) else None
        if isinstance(name, str) and name.isidentifier() and len(name) <= 40:
            return name
    return "error"
