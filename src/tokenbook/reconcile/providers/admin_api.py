"""Reads every page of a report with an admin key, or fails."""

import re
import ssl
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Generic, TypeVar
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import msgspec
import truststore
import urllib3

from tokenbook.config.settings import is_loopback
from tokenbook.reconcile.providers.base import FetchFailed, NoSuchReport

ATTEMPTS = 4
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 90
MAX_PAGES = 2000
_TIMEOUT = urllib3.Timeout(connect=15, read=120)
_PASSING = (408, 429, 500, 502, 503, 504, 529)
_CURSOR_EXPIRED = 410

Item = TypeVar("Item")
Query = Mapping[str, str | int | Sequence[str]]


class Page(msgspec.Struct, Generic[Item]):
    data: list[Item]
    has_more: bool
    next_page: str | None = None
    data_refreshed_at: str | None = None


def _pool(url: str) -> urllib3.PoolManager:
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    proxies = {} if is_loopback(url) or proxy_bypass(urlsplit(url).netloc) else getproxies()
    if not (proxy := proxies.get("https") or proxies.get("all")):
        return urllib3.PoolManager(ssl_context=context)
    try:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(address.url, proxy_headers=login, ssl_context=context)
    except ValueError:
        raise FetchFailed("HTTPS_PROXY is not the address of an HTTP proxy") from None


class Client:
    def __init__(self, url: str, key: str, variable: str, headers: Mapping[str, str]) -> None:
        self._url, self._key, self._variable, self._headers = url, key, variable, dict(headers)
        self._pool = _pool(url)
        self._answered: set[str] = set()

    def close(self) -> None:
        self._pool.clear()

    def pages(self, path: str, query: Query, shape: type[Page[Item]]) -> list[Page[Item]]:
        """If the cursor expires, the pages so far are dropped: the data has changed under them."""
        for _ in range(ATTEMPTS - 1):
            try:
                return self._pages(path, query, shape)
            except FetchFailed as failure:
                if failure.status == 404 and path not in self._answered:
                    raise NoSuchReport(str(failure), failure.status) from None
                if failure.status != _CURSOR_EXPIRED:
                    raise
        return self._pages(path, query, shape)

    def _pages(self, path: str, query: Query, shape: type[Page[Item]]) -> list[Page[Item]]:
        pages: list[Page[Item]] = []
        cursors: set[str] = set()
        earlier: set[bytes] = set()
        while len(pages) < MAX_PAGES:
            where = f"page {len(pages) + 1} of {path}"
            body = self._get(f"{self._url}{path}?{urlencode(query, doseq=True)}", where)
            self._answered.add(path)
            try:
                pages.append(page := msgspec.json.decode(body, type=shape, strict=False))
            except (msgspec.DecodeError, UnicodeError) as error:
                raise FetchFailed(f"{where} is not a report: {self._scrub(str(error))}") from None
            filled = [row for row in page.data if getattr(row, "results", True)]
            rows = set(map(msgspec.json.encode, filled))
            # Flat rows can be equal where a host groups by more than it shows; buckets cannot.
            has_twins = len(rows) < len(filled) and hasattr(filled[0], "results")
            if has_twins or rows & earlier:
                raise FetchFailed(f"{where} repeats rows, which would be counted twice. Try again")
            earlier |= rows
            if not page.has_more:
                return pages
            if not page.next_page or page.next_page in cursors:
                raise FetchFailed(f"{where} says that there is more, and gives no new cursor")
            cursors.add(page.next_page)
            query = {**query, "page": page.next_page}
        raise FetchFailed(f"{path} has more than {MAX_PAGES} pages")

    def _get(self, url: str, where: str) -> bytes:
        for attempt in range(1, ATTEMPTS + 1):
            wait = FIRST_WAIT_SECONDS * 2 ** (attempt - 1)
            try:
                # A redirect would carry the key to a host that nobody chose.
                reply = self._pool.request(
                    "GET",
                    url,
                    headers=self._headers,
                    redirect=False,
                    retries=False,
                    timeout=_TIMEOUT,
                )
            except urllib3.exceptions.HTTPError as error:
                cause = type(error).__name__
                failure = FetchFailed(f"{self._url} gave no whole reply for {where} ({cause})")
            else:
                if reply.status == 200:
                    return reply.data
                failure = FetchFailed(f"{where} {self._refusal(reply)}", reply.status)
                if reply.status not in _PASSING:
                    break
                wait = _retry_after(reply, wait)
            if wait > LONGEST_WAIT_SECONDS:
                raise FetchFailed(f"{failure}. It asks for a long wait, so try again later")
            if attempt < ATTEMPTS:
                time.sleep(wait)
        raise failure

    def _refusal(self, reply: urllib3.BaseHTTPResponse) -> str:
        answer = f"was answered with status {reply.status}"
        if reply.status in (401, 403):  # Their text quotes part of the key.
            return f"{answer}. {self._variable} must hold an admin key, not an ordinary API key"
        if 300 <= reply.status < 400:
            return f"{answer}, a redirect, which an admin key never follows. Check `bills_url`"
        with suppress(ValueError, LookupError, TypeError):
            message = msgspec.json.decode(reply.data)["error"]["message"]
            return f"{answer}: {self._scrub(str(message))}"
        return answer

    def _scrub(self, text: str) -> str:
        text = re.sub(r"\bsk-\S+", "[key]", text.replace(self._key, "[key]"))
        return " ".join(text.split())[:300].rstrip(".")


def _retry_after(reply: urllib3.BaseHTTPResponse, otherwise: float) -> float:
    written = reply.headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", written):
        return float(written)
    with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return urllib3.Retry().parse_retry_after(written)
    return otherwise
