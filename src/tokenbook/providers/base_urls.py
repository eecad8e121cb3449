"""The environment variables that tell SDKs where their provider is."""

from typing import NamedTuple


class Variable(NamedTuple):
    name: str
    provider: str
    # What it holds beyond the provider's host. None for one that is only followed where it is
    # already set: setting it would outrank another, or needs a host that only the user knows.
    path: str | None


BASE_URL_VARIABLES = (
    Variable("OPENAI_BASE_URL", "openai", "/v1"),
    Variable("ANTHROPIC_BASE_URL", "anthropic", ""),
    Variable("GOOGLE_GEMINI_BASE_URL", "gemini", ""),
    Variable("OPENAI_API_BASE", "openai", None),
    Variable("ANTHROPIC_API_URL", "anthropic", None),
    Variable("UPSTAGE_API_BASE", "upstage", None),
    Variable("AZURE_OPENAI_ENDPOINT", "azure", None),
    Variable("GOOGLE_VERTEX_BASE_URL", "vertex", None),
    Variable("ANTHROPIC_VERTEX_BASE_URL", "vertex", None),
)
