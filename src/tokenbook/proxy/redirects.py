"""Works out the request that follows a redirect, as the caller's own HTTP client would have.

The proxy follows redirects itself. A caller that followed one would leave the proxy behind, and
take its virtual key and its tags along.
"""

from typing import NamedTuple

from multidict import CIMultiDict
from yarl import URL

from tokenbook.keys.key import KEY_HEADER
from tokenbook.model.errors import Rejection
from tokenbook.providers.registry import DEFAULT_PROVIDER, SECRET_HEADERS
from tokenbook.proxy.auth import SUBPROTOCOLS

REDIRECT_STATUSES = frozenset({301, 302, 303, 307, 308})
# As in browsers and httpx.
MAX_REDIRECTS = 20
_BODY_HEADERS = ("content-type", "content-encoding", "content-language", "content-location")
# HTTP clients send these to one origin only.
_ORIGIN_HEADERS = ("authorization", "cookie", KEY_HEADER)
# These clients do not follow redirects unless they are told to.
_NON_FOLLOWING_AGENTS = ("curl/", "python-httpx")


class Hop(NamedTuple):
    """One of the requests that a chain of redirects leads through."""

    method: str
    url: URL
    headers: CIMultiDict[str]
    redirects: int = 0

    def follow(self, status: int, location: str, from_caller: CIMultiDict[str]) -> "Hop":
        """Return the next request, or raise Rejection. `from_caller` are the caller's headers."""
        url, method, headers = self._resolve(location), self.method, self.headers.copy()
        if (status in (302, 303) and method != "HEAD") or (status, method) == (301, "POST"):
            method = "GET"
            for name in _BODY_HEADERS:
                headers.popall(name, None)
        if not keeps_origin(self.url, url):
            _drop_secrets(headers, from_caller)
        return Hop(method, url, headers, self.redirects + 1)

    def _resolve(self, location: str) -> URL:
        """No error quotes the location, which may be signed or contain a key."""
        try:
            # It stays encoded as it is, or a signature would no longer match.
            url = self.url.join(URL(location.replace(" ", "%20"), encoded=True))
            is_valid = url.scheme in ("http", "https") and bool(url.host and url.port)
        except ValueError:
            is_valid = False
        if not is_valid:
            problem = "to an address that is not valid"
        elif (self.url.scheme, url.scheme) == ("https", "http"):
            problem = "from https to http, which is not followed"
        elif self.redirects >= MAX_REDIRECTS:
            problem = f"more than {MAX_REDIRECTS} times"
        else:
            return url.with_user(None)
        message = f"{self.url.host} redirected the request {problem}. Check its base_url."
        raise Rejection(502, "bad_redirect", message)


def keeps_origin(old: URL, new: URL) -> bool:
    """Return whether the origin is the same, or only moves from http to https."""
    ends = (old.scheme, old.port), (new.scheme, new.port)
    is_same_host = (old.host or "").lower() == (new.host or "").lower()
    return is_same_host and (ends[0] == ends[1] or ends == (("http", 80), ("https", 443)))


def _drop_secrets(headers: CIMultiDict[str], from_caller: CIMultiDict[str]) -> None:
    """Keep only those that the caller's client would itself have sent to another origin.

    Clients keep headers such as `x-api-key`. A key that the proxy added or moved is never kept.
    """
    agent = from_caller.get("user-agent")
    would_follow = agent and not agent.startswith(_NON_FOLLOWING_AGENTS)
    for name in (*_ORIGIN_HEADERS, *SECRET_HEADERS):
        is_from_caller = headers.getall(name, None) == from_caller.getall(name, None)
        if name in _ORIGIN_HEADERS or not (would_follow and is_from_caller):
            headers.popall(name, None)
    if offered := ",".join(headers.popall(SUBPROTOCOLS, ())):
        key_prefix = DEFAULT_PROVIDER.auth.key_subprotocol
        names = map(str.strip, offered.split(","))
        headers[SUBPROTOCOLS] = ", ".join(n for n in names if not n.startswith(key_prefix))
