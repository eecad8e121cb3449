"""An HTTP client that reads every page of a report with an admin key, or fails.

urllib3 is slow to import, so this module is imported only when a bill is fetched.
"""

import logging
import re
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, Self
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import msgspec
import truststore
import urllib3

from tokenbook.config.settings import is_loopback
from tokenbook.reconcile.providers.base import BillRequest, FetchFailed, ReportNotFound, RowT

ATTEMPTS = 4
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 90
MAX_PAGES = 2000
_TIMEOUT = urllib3.Timeout(connect=15, read=120)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 529)
_CURSOR_EXPIRED = 410

_Query = Mapping[str, str | int | Sequence[str]]


class ReportPage(msgspec.Struct, Generic[RowT]):
    """One page of a report from an admin API."""

    data: list[RowT]
    has_more: bool
    next_page: str | None = None
    data_refreshed_at: str | None = None


class _Retry(urllib3.Retry):
    """Backs off from the first retry, and gives up if the host asks for a long wait."""

    RETRY_AFTER_STATUS_CODES = frozenset()  # `status_forcelist` alone decides what is retried.

    def get_backoff_time(self) -> float:
        return super().get_backoff_time() or self.backoff_factor

    def get_retry_after(self, response: urllib3.BaseHTTPResponse) -> float | None:
        """Accept fractional seconds too, and ignore a header that cannot be parsed."""
        value = response.headers.get("retry-after", "").strip()
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
            return float(value)
        with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            return self.parse_retry_after(value)
        return None

    def sleep_for_retry(self, response: urllib3.BaseHTTPResponse) -> bool:
        return super().sleep_for_retry(response) or self.get_retry_after(response) == 0

    def is_long_wait(self, response: urllib3.BaseHTTPResponse | None) -> bool:
        seconds = self.get_retry_after(response) if response else None
        return (seconds or 0) > LONGEST_WAIT_SECONDS

    def increment(self, *args: Any, **kwargs: Any) -> Self:
        retry = self.new(total=0) if self.is_long_wait(kwargs.get("response")) else self
        return urllib3.Retry.increment(retry, *args, **kwargs)


_RETRY = _Retry(
    total=ATTEMPTS - 1,
    status_forcelist=_TRANSIENT_STATUSES,
    backoff_factor=FIRST_WAIT_SECONDS,
    raise_on_status=False,
)


def _open_pool(url: str) -> urllib3.PoolManager:
    # urllib3 would warn of each retry. Only the final failure is worth reporting.
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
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


class AdminApiClient:
    """A connection to a provider's admin API. Its error messages never contain the key."""

    def __init__(self, request: BillRequest, key: str, headers: Mapping[str, str]) -> None:
        self._url = request.url or str(request.account.provider.base_url)
        self.request, self._key, self._headers = request, key, headers
        self._pool = _open_pool(self._url)
        self._existing_paths: set[str] = set()

    def close(self) -> None:
        self._pool.clear()

    def pages(self, path: str, query: _Query, row_type: type[RowT]) -> list[ReportPage[RowT]]:
        """Read a whole report. If the cursor expires, the data has changed, so start again."""
        for _ in range(ATTEMPTS - 1):
            try:
                return self._read_pages(path, query, row_type)
            except FetchFailed as failure:
                if failure.status == 404 and path not in self._existing_paths:
                    raise ReportNotFound(str(failure), failure.status) from None
                if failure.status != _CURSOR_EXPIRED:
                    raise
        return self._read_pages(path, query, row_type)

    def _read_pages(self, path: str, query: _Query, row_type: type[RowT]) -> list[ReportPage[RowT]]:
        page_type = ReportPage[row_type]  # type: ignore[valid-type]
        pages: list[ReportPage[RowT]] = []
        cursors: set[str] = set()
        earlier_rows: set[bytes] = set()
        while len(pages) < MAX_PAGES:
            label = f"page {len(pages) + 1} of {path}"
            body = self._get(f"{self._url}{path}?{urlencode(query, doseq=True)}", label)
            self._existing_paths.add(path)
            try:
                pages.append(page := msgspec.json.decode(body, type=page_type, strict=False))
            except (msgspec.DecodeError, UnicodeError) as error:
                raise FetchFailed(f"{label} is not a report: {self._redact(str(error))}") from None
            non_empty = [row for row in page.data if getattr(row, "results", True)]
            rows = set(map(msgspec.json.encode, non_empty))
            # Flat rows can be equal if the host groups by a field that it omits. Buckets cannot.
            has_duplicates = len(rows) < len(non_empty) and hasattr(non_empty[0], "results")
            if has_duplicates or rows & earlier_rows:
                raise FetchFailed(f"{label} repeats rows, which would be counted twice. Try again")
            earlier_rows |= rows
            if not page.has_more:
                return pages
            if not page.next_page or page.next_page in cursors:
                raise FetchFailed(f"{label} says that there is more, but gives no new cursor")
            cursors.add(page.next_page)
            query = {**query, "page": page.next_page}
        raise FetchFailed(f"{path} has more than {MAX_PAGES} pages")

    def _get(self, url: str, label: str) -> bytes:
        try:
            # Following a redirect would send the key to a host that the user did not choose.
            response = self._pool.request(
                "GET", url, headers=self._headers, redirect=False, retries=_RETRY, timeout=_TIMEOUT
            )
        except urllib3.exceptions.HTTPError as error:
            cause = error.reason if isinstance(error, urllib3.exceptions.MaxRetryError) else error
            message = f"{self._url} gave no complete response for {label} ({type(cause).__name__})"
            raise FetchFailed(message) from None
        if response.status == 200:
            return response.data
        message = f"{label} failed with status {response.status}{self._error_detail(response)}"
        if response.status in _TRANSIENT_STATUSES and _RETRY.is_long_wait(response):
            message += ". The host asks for a long wait, so try again later"
        raise FetchFailed(message, response.status)

    def _error_detail(self, response: urllib3.BaseHTTPResponse) -> str:
        if response.status in (401, 403):  # These bodies quote part of the key, so are not shown.
            variable = self.request.settings.admin_key_env
            return f". {variable} must hold an admin key, not an ordinary API key"
        if 300 <= response.status < 400:
            return ", a redirect, which is never followed with an admin key. Check `bills_url`"
        with suppress(ValueError, LookupError, TypeError):
            return f": {self._redact(str(msgspec.json.decode(response.data)['error']['message']))}"
        return ""

    def _redact(self, text: str) -> str:
        text = re.sub(r"\bsk-\S+", "[key]", text.replace(self._key, "[key]"))
        return " ".join(text.split())[:300].rstrip(".")
