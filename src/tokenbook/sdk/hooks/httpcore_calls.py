"""Meters an httpx request at the moment when httpcore gives it a connection.

This is the hook for a client whose transport is not simply the stock one. Mocks, recordings and
caches all answer above it, so they see the request and the response just as the program does, and
only what is really sent becomes a call. Each retry of a transport passes here too.
"""

import copy
from types import ModuleType
from typing import Any

from tokenbook.sdk.attempt import begin_attempt, current_attempt
from tokenbook.sdk.code_location import known_caller
from tokenbook.sdk.diagnostics import log_error
from tokenbook.sdk.hooks.httpx_calls import READERS, asend_metered, send_metered, sender, was_sent
from tokenbook.sdk.instrument import Method, Patches
from tokenbook.sdk.tag_scope import setting


class _Exchange:
    """Stands in for the connection of one pooled request, and converts to and from httpx."""

    connection: Any = None
    _is_used = False

    def __init__(self, httpcore: ModuleType, request: Any) -> None:
        self._httpcore, self._original = httpcore, request
        httpx, self._client, home, account, caller = sender.get()
        self._httpx = httpx
        url = request.url
        place = {"scheme": url.scheme.decode(), "host": url.host.decode(), "port": url.port}
        self._request = httpx.Request(
            request.method.decode(),
            httpx.URL(raw_path=url.target, **place),
            headers=request.headers,
            stream=request.stream,
        )
        outer = current_attempt.get()
        with setting(known_caller, caller):
            self.attempt = begin_attempt(home, READERS, self._request, outer, account)
        # An attempt that began above the transport needs to know how this try ends.
        self._outer = None if self.attempt else outer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connection, name)

    def handle_request(self, _: Any) -> Any:
        def send(request: Any) -> Any:
            return self._to_httpx(self.connection.handle_request(self._to_httpcore(request)))

        with self:
            sent = send_metered(self._httpx, send, self._client, self._request, self.attempt)
        return self._from_httpx(sent)

    async def handle_async_request(self, _: Any) -> Any:
        async def send(request: Any) -> Any:
            handle = self.connection.handle_async_request
            return self._to_httpx(await handle(self._to_httpcore(request)))

        with self:
            sent = await asend_metered(self._httpx, send, self._client, self._request, self.attempt)
        return self._from_httpx(sent)

    def __enter__(self) -> None:
        self._is_used = False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._outer and isinstance(error, Exception):
            self._outer.last_try = error, was_sent(error)
        # httpcore 1 would keep a place in its pool for a new connection that is never opened.
        unused: Any = None if self._is_used else self.connection
        while getattr(unused, "_connection", None):
            unused = unused._connection
        if hasattr(unused, "_connect_failed"):
            unused._connect_failed = True

    def _to_httpcore(self, request: Any) -> Any:
        self._is_used, sent = True, copy.copy(self._original)
        sent.headers, sent.stream = request.headers.raw, request.stream
        return sent

    def _to_httpx(self, response: Any) -> Any:
        if self._outer:
            self._outer.last_try = response.status
        parts = {"headers": response.headers, "extensions": response.extensions}
        return self._httpx.Response(response.status, stream=response.stream, **parts)

    def _from_httpx(self, response: Any) -> Any:
        parts = {"headers": response.headers.raw, "extensions": response.extensions}
        return self._httpcore.Response(response.status_code, content=response.stream, **parts)


def hook(httpcore: ModuleType, patches: Patches) -> None:
    def metered(pooled: Any, connection: Any) -> Any:
        if not patches.is_installed:
            return connection
        # The pool asks again if another request took the connection first.
        if not hasattr(pooled, "_tokenbook_exchange"):
            try:
                pooled._tokenbook_exchange = _Exchange(httpcore, pooled.request)
            except Exception as error:
                log_error(error)
                return connection
        pooled._tokenbook_exchange.connection = connection
        return pooled._tokenbook_exchange

    def around_wait(wait: Method) -> Method:
        def wait_for_connection(self: Any, *args: Any, **kwargs: Any) -> Any:
            connection = wait(self, *args, **kwargs)
            return metered(self, connection) if sender.get(None) else connection

        return wait_for_connection

    def around_async_wait(wait: Method) -> Method:
        async def wait_for_connection(self: Any, *args: Any, **kwargs: Any) -> Any:
            connection = await wait(self, *args, **kwargs)
            return metered(self, connection) if sender.get(None) else connection

        return wait_for_connection

    def around_async_send(send: Method) -> Method:
        def handle_async_request(self: Any, request: Any) -> Any:
            attempt = current_attempt.get()
            if attempt and attempt.has_own_socket and request.method != b"CONNECT":
                attempt.watch_connection(self._network_stream)
            return send(self, request)

        return handle_async_request

    patches.decorate(httpcore.AsyncHTTP11Connection, "handle_async_request", around_async_send)
    # Not the pool's `handle_request`, which respx replaces.
    pools = httpcore._sync.connection_pool, httpcore._async.connection_pool
    patches.decorate(pools[0].PoolRequest, "wait_for_connection", around_wait)
    patches.decorate(pools[1].AsyncPoolRequest, "wait_for_connection", around_async_wait)
