"""The providers that tokenbook knows, and where they are."""

import re

import msgspec


class Provider(msgspec.Struct, frozen=True):
    name: str
    # Where the proxy sends `/<name>/...` unless the settings say otherwise.
    base_url: str
    # Matches its host names. A group named `region` captures a region that may cost more.
    hosts: str
    # Whose errors its SDKs can read: openai, anthropic or gemini.
    error_shape: str = "openai"
    accepts_include_usage: bool = True


PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("openai", "https://api.openai.com", r"((?P<region>\w\w)\.)?api\.openai\.com"),
        Provider("anthropic", "https://api.anthropic.com", r"api\.anthropic\.com", "anthropic"),
        Provider(
            "gemini",
            "https://generativelanguage.googleapis.com",
            r"generativelanguage\.googleapis\.com",
            "gemini",
        ),
        Provider(
            "vertex",
            "https://aiplatform.googleapis.com",
            r"([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com",
            "gemini",
        ),
        Provider("upstage", "https://api.upstage.ai", r"(kr\.)?api\.upstage\.ai"),
    )
}


def identify_host(host: str) -> tuple[Provider | None, str | None]:
    """The provider at a host name, and the region that the name implies."""
    for provider in PROVIDERS.values():
        if found := re.fullmatch(provider.hosts, host):
            return provider, found.groupdict().get("region")
    return None, None
