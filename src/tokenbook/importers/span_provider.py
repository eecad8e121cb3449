"""Finds the provider of a span's call, from its host, the name that it gives, or its model."""

import re
from typing import NamedTuple

from tokenbook.config.settings import Settings
from tokenbook.importers import span_attributes as named
from tokenbook.importers.span_attributes import number, text
from tokenbook.providers.profile import Provider
from tokenbook.providers.registry import PROVIDERS, identify_host, provider_named
from tokenbook.wire.otlp import Attributes
from tokenbook.wire.recognition import provider_of_response_id
from tokenbook.wire.routes import region_in_path

_FROM_MODEL = "the span names no known provider, so the usual one for its model is assumed"
_SPELLINGS = {
    name: provider
    for provider in PROVIDERS.values()
    for name in (provider.name, *provider.clients.span_names)
}
_RESELLERS = [(p.clients.span_models, p) for p in PROVIDERS.values() if p.clients.span_models]


class SpanProvider(NamedTuple):
    """Who served a call and where, and what had to be assumed to say so."""

    provider: Provider
    region: str | None = None
    assumption: str | None = None
    # What a framework put before the provider's own name for the model.
    model_prefix: str = ""

    def model(self, attributes: Attributes, names: tuple[str, ...]) -> str | None:
        return (text(attributes, names) or "").removeprefix(self.model_prefix) or None


def span_address(attributes: Attributes) -> tuple[str, int | None]:
    return (text(attributes, named.HOST) or "").lower(), number(attributes, named.PORT)


class ProviderFinder:
    """Knows the built-in providers and those in the user's settings."""

    def __init__(self, settings: Settings) -> None:
        accounts = settings.accounts()
        self._regions = {a.path_name: a.settings.region for a in accounts}
        self._by_name = _SPELLINGS | {a.provider.name: a.provider for a in accounts}
        self._by_address: dict[tuple[str | None, int | None], set[Provider]] = {}
        for account in accounts:
            if account.settings.base_url:
                from yarl import URL  # Most imports would only wait for it to load.

                url = URL(account.settings.base_url)
                self._by_address.setdefault((url.host, url.port), set()).add(account.provider)

    def find(self, attributes: Attributes) -> SpanProvider:
        """Prefer the host to the provider's name, which often only names the SDK's vendor."""
        host, port = span_address(attributes)
        provider, region = identify_host(host, port) if host else (None, None)
        configured = self._by_address.get((host, port or 443), ())
        if len(configured) == 1:
            (provider,) = configured
        model = (text(attributes, named.REQUESTED_MODEL + named.SERVED_MODEL) or "").lower()
        found = SpanProvider(provider) if provider else self._without_host(attributes, model)
        region = self._regions.get(found.provider.name) or region or region_in_path(model)
        return found._replace(region=region)

    def _without_host(self, attributes: Attributes, model: str) -> SpanProvider:
        name = (text(attributes, named.PROVIDER) or "unknown").lower()
        provider = self._named(name)
        # The name may be the SDK's vendor or the model's maker, while the ids show a reseller.
        if not provider or provider.models:
            if reseller := provider_of_response_id(named.response_id(attributes) or ""):
                return SpanProvider(PROVIDERS[reseller])
            for pattern, candidate in _RESELLERS:
                if re.search(pattern, model):
                    return SpanProvider(candidate)
        if provider:
            return SpanProvider(provider)
        # The name is a framework's. Some of those write a model as `provider/model`.
        prefix, slash, _ = model.partition("/")
        if slash and (provider := self._named(prefix)):
            return SpanProvider(provider, assumption=_FROM_MODEL, model_prefix=f"{prefix}/")
        for maker in PROVIDERS.values():
            if maker.makes(model.removeprefix("models/")):
                return SpanProvider(maker, assumption=_FROM_MODEL)
        return SpanProvider(provider_named(name))

    def _named(self, name: str) -> Provider | None:
        """A name may end with the provider's API, as in `azure.responses`."""
        while name and name not in self._by_name:
            name = name.rpartition(".")[0]
        return self._by_name.get(name)
