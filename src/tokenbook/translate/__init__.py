"""Translates OpenAI Chat Completions to and from Gemini and Anthropic, with no I/O.

The names below are the public Python API. Start with `translation.py`, which turns one request into
a provider's own and returns the translator for its response. `routing.py` chooses the provider from
the model's name.
"""

from tokenbook.translate.errors import FailedReply, Untranslatable
from tokenbook.translate.python_api import (
    GeminiContents,
    NativeBody,
    from_anthropic,
    from_anthropic_stream,
    from_gemini,
    from_gemini_stream,
    gemini_contents,
    to_anthropic,
    to_gemini,
)

__all__ = [
    "FailedReply",
    "GeminiContents",
    "NativeBody",
    "Untranslatable",
    "from_anthropic",
    "from_anthropic_stream",
    "from_gemini",
    "from_gemini_stream",
    "gemini_contents",
    "to_anthropic",
    "to_gemini",
]
