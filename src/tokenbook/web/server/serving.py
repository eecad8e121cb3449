"""Serves the dashboard on uvicorn, with its guards, sign-in, health check and metrics."""

import asyncio
import gc
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from tokenbook.keys.roles import Principal
from tokenbook.web.access import requires
from tokenbook.web.app import create_app
from tokenbook.web.server.guards import BrowserGuards
from tokenbook.web.server.metrics import metrics
from tokenbook.web.server.preparer import keep_prepared
from tokenbook.web.server.sign_in import HEALTH, SignIn
from tokenbook.web.server.site import Site

_SHUTDOWN_SECONDS = 3
# A page makes many objects and few cycles. With the default, 700, it is collected over and over.
_GC_THRESHOLD = 50_000
_DEMO_VISITOR = Principal("(demo)", "viewer")


def _is_a_fault(record: logging.LogRecord) -> bool:
    """uvicorn logs a traceback for each stalled request that a shutdown cancels."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def guarded_app(site: Site, on_page: Callable[[], None] = lambda: None) -> ASGIApp:
    app = create_app(site.home, site.proxy_url, None if site.needs_sign_in else _DEMO_VISITOR)
    app.state.on_page = on_page
    app.add_route(HEALTH, lambda _: PlainTextResponse("ok\n"))
    app.get("/metrics", include_in_schema=False, openapi_extra=requires("read_calls"))(metrics)
    signed_in = SignIn(app, site, app.state.settings_cache) if site.needs_sign_in else app
    return BrowserGuards(signed_in, site)


class DashboardServer(uvicorn.Server):
    """A uvicorn server that checks its certificate at once, and handles signals only if asked."""

    def __init__(self, site: Site) -> None:
        self._page_shown = threading.Event()
        config = uvicorn.Config(
            guarded_app(site, self._page_shown.set),
            ws="none",
            lifespan="off",
            # URLs are not logged, because a sign-in link has a secret in it.
            access_log=False,
            log_config=None,
            log_level="error",
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        config.load()
        logging.getLogger("uvicorn.error").addFilter(_is_a_fault)
        config.ssl = site.certificate.context() if site.certificate else None
        super().__init__(config)
        self._site = site

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def stop_on_signals(self) -> None:
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
            number = getattr(signal, name, None)
            if number and (name, signal.getsignal(number)) != ("SIGHUP", signal.SIG_IGN):  # nohup
                signal.signal(number, self.handle_exit)

    def run_until_stopped(self) -> None:
        gc.freeze()  # Otherwise every collection would also scan the libraries' objects.
        gc.set_threshold(_GC_THRESHOLD)
        arguments = self._site.home, self._page_shown
        threading.Thread(target=keep_prepared, args=arguments, daemon=True).start()
        self.run([self._site.listener])
