"""The environment variables that tell SDKs where their provider is."""

from typing import NamedTuple


class BaseUrlVariable(NamedTuple):
    name: str
    provider: str
    # What it holds beyond the provider's host. None for one that is only followed where it is
    # already set: setting it would outrank another, or needs a host that only the user knows.
    path: str | None


BASE_URL_VARIABLES = (
    BaseUrlVariable("OPENAI_BASE_URL", "openai", "/v1"),
    BaseUrlVariable("ANTHROPIC_BASE_URL", "anthropic", ""),
    BaseUrlVariable("GOOGLE_GEMINI_BASE_URL", "gemini", ""),
    BaseUrlVariable("OPENAI_API_BASE", "openai", None),
    BaseUrlVariable("ANTHROPIC_API_URL", "anthropic", None),
    BaseUrlVariable("UPSTAGE_API_BASE", "upstage", None),
    BaseUrlVariable("AZURE_OPENAI_ENDPOINT", "azure", None),
    BaseUrlVariable("GOOGLE_VERTEX_BASE_URL", "vertex", None),
    BaseUrlVariable("ANTHROPIC_VERTEX_BASE_URL", "vertex", None),
)
