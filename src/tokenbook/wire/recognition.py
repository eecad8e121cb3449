"""Works out the API and the provider of a response that comes without its URL.

Many hosts copy OpenAI's and Anthropic's formats. A response is attributed to a provider only where
the evidence leaves no doubt.
"""

import re

from tokenbook.providers.compatible import SHARED_SIGNATURES
from tokenbook.providers.registry import DEFAULT_PROVIDER, PROVIDERS
from tokenbook.wire.decoding import LazyObject
from tokenbook.wire.formats.registry import FORMATS
from tokenbook.wire.spec import POSSIBLE, ApiSpec, PriceTest

_UNWRAPPERS = [spec.unwrap for spec in FORMATS if spec.unwrap]
_RESPONSE_TESTS = [(spec, spec.match_response) for spec in FORMATS if spec.match_response]
_USAGE_TESTS = [(spec, spec.match_usage) for spec in FORMATS if spec.match_usage]
_INCOMPLETE_TESTS = [spec.incomplete_reason for spec in FORMATS if spec.incomplete_reason]
_PROVIDER_CHOOSERS = {spec.maker: spec.choose_provider for spec in FORMATS if spec.choose_provider}
_ID_PREFIXES = {p.signature.id_prefix: p.name for p in PROVIDERS.values() if p.signature.id_prefix}
_ID_PREFIX = re.compile("|".join(map(re.escape, _ID_PREFIXES)))
_SIGNATURES = sorted(
    [*((p.name, p.signature) for p in PROVIDERS.values()), *((None, s) for s in SHARED_SIGNATURES)],
    key=lambda pair: pair[1].rank,
)
_FIELD_SIGNATURES = [(name, s) for name, s in _SIGNATURES if s.fields or s.usage_fields]
_CACHE_COUNT = re.compile(rb'"((?!\w*miss)\w*[cC]ache\w*)":\s*"?[1-9]')
_FRAMEWORK_COUNT = re.compile(rb'"(audio|image|video|(?:priority|flex)\w*)":\s*[1-9]')


def unwrap_response(response: LazyObject) -> LazyObject:
    """Return the response as its API sends it, even if given a stream's event or an SDK's dump."""
    for unwrap in _UNWRAPPERS:
        response = unwrap(response)
    return response


def recognize_response(response: LazyObject) -> ApiSpec | None:
    best, best_confidence = None, 0.0
    for spec, test in _RESPONSE_TESTS:
        confidence = test(response)
        if confidence is True:
            return spec
        if confidence > best_confidence:
            best, best_confidence = spec, confidence
    return best


def wrap_bare_usage(
    usage: LazyObject, likely_makers: tuple[str | None, ...]
) -> tuple[ApiSpec, LazyObject] | None:
    """Recognize a usage object, and put it in the smallest response that its reader accepts.

    `likely_makers` decides between APIs that name their counts alike.
    """
    # The default provider's API comes first, so it wins a tie only if no other is likely.
    hinted = set(likely_makers) - {DEFAULT_PROVIDER.name}

    def rank(candidate: tuple[ApiSpec, float]) -> tuple[float, bool]:
        spec, confidence = candidate
        return confidence, confidence == POSSIBLE and spec.maker in hinted

    spec, confidence = max(((spec, test(usage)) for spec, test in _USAGE_TESTS), key=rank)
    return (spec, LazyObject(spec.usage_wrapper % usage.json)) if confidence else None


def spec_at(spec: ApiSpec, provider: str) -> ApiSpec:
    """Return the provider's own API that passes on responses in this format, or else `spec`."""
    return next((s for s in FORMATS if s.wraps == spec.name and provider in s.hosts), spec)


def identify_provider(
    spec: ApiSpec, response: LazyObject, model: str, has_own_price: PriceTest
) -> str | None:
    if not spec.hosts:
        if reseller := provider_of_response_id(response.text("id")):
            return reseller
        usage = response.inner("usage")
        for name, signature in _FIELD_SIGNATURES:
            if response.has(*signature.fields) or usage.has(*signature.usage_fields):
                return name
    if len(spec.hosts) != 1 and (choose := _PROVIDER_CHOOSERS.get(spec.maker)):
        return choose(response, model, has_own_price)
    return spec.hosts[0] if spec.hosts else None


def provider_of_response_id(response_id: str) -> str | None:
    """Return the reseller whose prefix the id has, if any."""
    prefix = _ID_PREFIX.match(response_id)
    return prefix and _ID_PREFIXES[prefix[0]]


def incomplete_reason(response: LazyObject) -> str | None:
    """Return why a response's counts are not all that was billed, if its reader cannot see it."""
    return next(filter(None, (test(response) for test in _INCOMPLETE_TESTS)), None)


def find_framework_count(usage: LazyObject) -> str | None:
    """Return the name of a count that affects the price and is spelled as only LangChain does."""
    match = _FRAMEWORK_COUNT.search(usage.json)
    return match[1].decode() if match else None


def find_cache_count(usage: LazyObject) -> str | None:
    """Return the name of a field that counts cached tokens and is not zero."""
    match = _CACHE_COUNT.search(usage.json)
    return match[1].decode() if match else None
