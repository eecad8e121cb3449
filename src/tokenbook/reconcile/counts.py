"""A row of a provider's usage report, as counts by kind that never overlap."""

from collections.abc import Mapping
from typing import Any

_OPENAI_MEDIA = {"input": "input", "cache_read": "input_cached", "output": "output"}


def count(row: Mapping[str, Any], name: str, if_absent: int | None = None) -> int:
    value = row.get(name)
    if value is None and if_absent is not None:
        return if_absent
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or value < 0:
        raise ValueError(f"`{name}` is not a count")
    return value


def openai_counts(row: Mapping[str, Any]) -> dict[str, int]:
    """`input_tokens` holds the cache's reads and writes, and each total holds its media."""
    long_writes = count(row, "input_cache_write_12h_tokens", 0)
    short_writes = count(row, "input_cache_write_30m_tokens", 0)
    writes = count(row, "input_cache_write_tokens", short_writes + long_writes)
    reads = count(row, "input_cached_tokens", 0)
    uncached = count(row, "input_tokens") - reads - writes
    counts = {
        "input": uncached,
        "cache_read": reads,
        "cache_write": writes - long_writes,
        "cache_write_12h": long_writes,
        "output": count(row, "output_tokens"),
    }
    for kind, field in _OPENAI_MEDIA.items():
        for medium in ("audio", "image"):
            counts[f"{kind}_{medium}"] = tokens = count(row, f"{field}_{medium}_tokens", 0)
            counts[kind] -= tokens
    if min(counts.values()) < 0 or count(row, "input_uncached_tokens", uncached) != uncached:
        raise ValueError("the token counts of a row do not add up")
    return counts


def anthropic_counts(row: Mapping[str, Any]) -> dict[str, int]:
    writes, tools = row.get("cache_creation") or {}, row.get("server_tool_use") or {}
    if not (isinstance(writes, Mapping) and isinstance(tools, Mapping)):
        raise ValueError("`cache_creation` and `server_tool_use` must hold counts")
    return {
        "input": count(row, "uncached_input_tokens"),
        "cache_read": count(row, "cache_read_input_tokens", 0),
        "cache_write": count(writes, "ephemeral_5m_input_tokens", 0),
        "cache_write_1h": count(writes, "ephemeral_1h_input_tokens", 0),
        "output": count(row, "output_tokens"),
        "web_search": count(tools, "web_search_requests", 0),
    }
