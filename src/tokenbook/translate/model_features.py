"""What each generation of Gemini and Claude supports, inferred from the model's name.

An unrecognised name is treated as the newest generation.
"""

import re
from functools import lru_cache
from math import inf

import msgspec

from tokenbook.translate.chat import Effort, Json

_NEWEST = (99, 0)
_GEMINI_VERSION = re.compile(r"gemini-(\d{1,2})(?:\.(\d{1,2}))?(?!\d)")
_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")
_GEMINI_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192}
_GEMINI_MAX_BUDGET = 24_576
_GEMINI_MIN_PRO_BUDGET = 128


class GeminiModel(msgspec.Struct, frozen=True, gc=False):
    """A Gemini model's name and version."""

    name: str
    version: tuple[int, int]

    def thinking(self, effort: Effort) -> Json | None:
        """Return the closest `thinkingConfig`, or None if the model does not support thinking."""
        name, version = self.name, self.version
        if version < (2, 5) or (version < (3, 0) and "image" in name):
            return None
        if version < (3, 0):
            budget = _GEMINI_BUDGETS.get(effort, _GEMINI_MAX_BUDGET)
            return {"thinkingBudget": max(budget, _GEMINI_MIN_PRO_BUDGET if "pro" in name else 0)}
        if effort in ("none", "minimal"):
            return {"thinkingLevel": "MINIMAL" if "flash" in name and version < (3, 7) else "LOW"}
        if effort == "low" or (effort == "medium" and not name.startswith("gemini-3-pro")):
            return {"thinkingLevel": effort.upper()}
        has_xhigh = name.startswith(("gemini-4-neon", "gemini-4-hydrogen"))
        return {"thinkingLevel": "XHIGH" if has_xhigh and effort in ("xhigh", "max") else "HIGH"}


class ClaudeModel(msgspec.Struct, frozen=True, gc=False):
    """The limits and features of a Claude model."""

    version: tuple[int, int]
    max_output: int
    takes_forced_tools: bool
    # The `thinking` type that turns thinking off, if the model has one.
    thinking_off: str | None
    # The maximum numbers of strict tools, optional parameters and union parameters in a request.
    strict_limits: tuple[float, float, float]


@lru_cache(maxsize=256)
def gemini_model(model: str) -> GeminiModel:
    is_old_gemma = model.startswith(("gemma-2", "gemma-3"))
    return GeminiModel(model, (2, 0) if is_old_gemma else _parse_version(_GEMINI_VERSION, model))


@lru_cache(maxsize=256)
def claude_model(model: str) -> ClaudeModel:
    version = _parse_version(_CLAUDE_VERSION, model)
    if version < (3, 7):
        max_output = 8192 if version >= (3, 5) else 4096
    else:
        max_output = 32_000 if "opus" in model and version < (4, 5) else 64_000
    is_lenient = version <= (5, 0) or ("haiku" in model and version <= (5, 5))
    off = "disabled" if is_lenient and "fable" not in model and "mythos" not in model else None
    if "sonnet" in model and version == (5, 5):
        off = "between_tools"
    # For an unrecognised name, send the forced call and let Anthropic decide.
    takes_forced_tools = is_lenient or version == _NEWEST
    return ClaudeModel(version, max_output, takes_forced_tools, off, _strict_limits(model, version))


def _strict_limits(model: str, version: tuple[int, int]) -> tuple[float, float, float]:
    if version < (4, 1):
        return 0, 0, 0
    is_raised = version == (5, 6) and ("opus" in model or "sonnet" in model)
    return (256, inf, inf) if is_raised else (20, 24, 16)


def _parse_version(pattern: re.Pattern[str], model: str) -> tuple[int, int]:
    match = pattern.search(model)
    return (int(match[1]), int(match[2] or 0)) if match else _NEWEST
