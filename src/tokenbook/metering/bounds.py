"""Measures a request that a limit covers, and rewrites its output cap when the limit needs one."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

from tokenbook.model.call import DEFAULT_ACCOUNT, Call
from tokenbook.model.usage import ModelLimits
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.model_limits import model_limits
from tokenbook.providers.registry import provider_named
from tokenbook.wire.bounds import UnsentRequest
from tokenbook.wire.request import RequestFields
from tokenbook.wire.routes import Endpoint

# Headers whose value is computed from the body.
_DIGEST_HEADERS = ("content-md5", "content-digest", "repr-digest", "digest", "x-amz-content-sha256")


def is_signed(headers: Mapping[str, str]) -> bool:
    """Whether changing the request's body would invalidate a signature or a checksum."""
    has_digest = any(map(headers.__contains__, _DIGEST_HEADERS))
    return has_digest or headers.get("authorization", "").startswith("AWS4-")


@lru_cache(maxsize=256)
def _limits_of(book: PriceBook, provider: str, account: str) -> Callable[[str | None], ModelLimits]:
    """The same function each time, so that what is worked out with it can be remembered."""
    return partial(model_limits, book, provider, account)


def unsent_request(
    book: PriceBook,
    start: Call,
    endpoint: Endpoint,
    fields: RequestFields,
    headers: Mapping[str, str],
    body: bytes,
) -> UnsentRequest:
    """`body` must be uncompressed. Pass the result to the spec's `request_bounds`."""
    return UnsentRequest(
        provider_named(start.provider),
        fields,
        body,
        book.settings.holds,
        endpoint.spec.output,
        start.model,
        _limits_of(book, start.provider, start.account or DEFAULT_ACCOUNT),
        endpoint.path,
        endpoint.streams,
        is_signed(headers),
        endpoint.spec.prompt,
    )
