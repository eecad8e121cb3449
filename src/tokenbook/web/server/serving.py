"""The pages with all that goes around them, on uvicorn."""

import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from tokenbook.web.app import create_app
from tokenbook.web.server.guards import BrowserGuards
from tokenbook.web.server.metrics import metrics
from tokenbook.web.server.sign_in import HEALTH, SignIn
from tokenbook.web.server.site import Site

FINISH_SECONDS = 3


def guarded_app(site: Site) -> ASGIApp:
    app = create_app(site.home)
    if site.proxy_url:
        app.state.proxy_url = site.proxy_url
    app.add_route(HEALTH, lambda _: PlainTextResponse("ok\n"))
    app.add_route("/metrics", metrics)
    return BrowserGuards(SignIn(app, site), site)


class DashboardServer(uvicorn.Server):
    """Raises at once if the certificate cannot be used. Signals are left to its owner."""

    def __init__(self, site: Site) -> None:
        config = uvicorn.Config(
            guarded_app(site),
            ws="none",
            lifespan="off",
            # A URL may hold anything that someone has pasted, so none is logged.
            access_log=False,
            log_config=None,
            log_level="error",
            server_header=False,
            timeout_graceful_shutdown=FINISH_SECONDS,
        )
        config.load()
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
        gc.freeze()  # Or a page that makes many objects would pay to walk all of the libraries'.
        self.run([self._site.listener])
