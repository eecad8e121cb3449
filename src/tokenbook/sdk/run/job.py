"""One run: starts the proxy, runs the command, and totals the calls that carry the run's tag."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenbook.budgets.rejections import EXCEEDED, UNPRICED
from tokenbook.config.loading import load_settings
from tokenbook.config.settings import Settings
from tokenbook.ledger.journal import Journal
from tokenbook.ledger.query import Filter, Query
from tokenbook.metering.own_proxies import announce_proxy
from tokenbook.metering.tags import Tags, parse_tags
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.errors import TokenbookError
from tokenbook.pricing.current import CurrentPrices
from tokenbook.proxy.app import Proxy
from tokenbook.proxy.auth import Authenticator
from tokenbook.proxy.startup import listen
from tokenbook.proxy.worker import new_loop, serving
from tokenbook.remote.server import RemoteServer
from tokenbook.reports.report import Report, build_report
from tokenbook.sdk.instrument import server_in_use
from tokenbook.sdk.process import CallSink
from tokenbook.sdk.remote_state import RemoteTrackerState
from tokenbook.sdk.run.environment import (
    Redirection,
    RunNotice,
    command_environment,
    outer_run,
    set_by_env_files,
)
from tokenbook.sdk.scope_cost import ScopeCost
from tokenbook.services.context import AppContext

_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT", "SIGBREAK")
_ENDING = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGBREAK")


class CommandNotStarted(TokenbookError):
    def __init__(self, name: str, error: OSError) -> None:
        super().__init__(f"{name} cannot be run: {error.strerror}.")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


async def run_command(
    command: Sequence[str], environment: Mapping[str, str], on_late_signal: Callable[[], object]
) -> int:
    """Its exit status, which is minus the number of a signal that ended it."""
    loop = asyncio.get_running_loop()
    started: list[subprocess.Popen[bytes]] = []

    def pass_on(number: signal.Signals) -> None:
        child = started[0]
        if child.returncode is not None:
            if number.name in _ENDING:
                on_late_signal()
        elif not (number.name in _FROM_THE_KEYBOARD and _has_the_keyboard()):
            child.send_signal(number)

    def handle(number: int, _: object) -> None:
        with suppress(RuntimeError):  # The loop has ended, and only the summary is left.
            loop.call_soon_threadsafe(pass_on, signal.Signals(number))

    for name in _PASSED_ON:
        # One that is ignored, as under nohup, must stay so for the command.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), handle)
    try:
        started.append(subprocess.Popen(command, env=environment, close_fds=False))
    except OSError as error:
        raise CommandNotStarted(command[0], error) from None
    return await asyncio.to_thread(started[0].wait)


def _has_the_keyboard() -> bool:
    """If so, the command has had Ctrl-C from the terminal, and a second would mean "at once"."""
    if not hasattr(os, "tcgetpgrp"):
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@asynccontextmanager
async def serving_for_team(
    home: Path,
    server: RemoteServer,
    settings: Settings,
    listener: socket.socket,
    tags: Tags,
    spent: ScopeCost,
) -> AsyncIterator[None]:
    with closing(RemoteTrackerState(home, server)) as books:
        books.connect()
        keeper = CallSink(books)
        keeper.tags, keeper.listeners = tags, (spent,)
        async with Proxy(settings, keeper.door(), Authenticator(home)).listening(listener):
            yield


RUN_TAG = "tokenbook_run"
# How long replies are waited for that the command left behind, which are billed all the same.
LAST_REPLIES_SECONDS = 30

log = logging.getLogger(__name__)


class RunResult(msgspec.Struct):
    run_id: str
    status: int = 0
    # Each Python that could not load the tracker, and why.
    untracked: list[str] = []
    left_alone: dict[str, Path] = {}
    # The shared server that has its rows, if one does, and the calls that our proxy booked there.
    server_url: str | None = None
    proxied: ScopeCost = msgspec.field(default_factory=lambda: ScopeCost(is_tracked=True))


def run(home: Path, command: Sequence[str], tags: Tags) -> RunResult:
    outer = outer_run().tags
    # A run inside another has an id that begins with that one's, and so counts in its total.
    run_id = ".".join(filter(None, (outer.get(RUN_TAG), os.urandom(5).hex())))
    tags = parse_tags({RUN_TAG: run_id}).over(tags.over(parse_tags(outer)))
    finished = RunResult(run_id, left_alone=set_by_env_files(command))
    with tempfile.TemporaryDirectory(prefix="tokenbook-run-") as folder:
        untracked = Path(folder, "untracked")
        untracked.touch()
        notice = RunNotice(tags.as_dict(), untracked=str(untracked))
        with asyncio.Runner(loop_factory=new_loop) as runner, suppress(TimeoutError):
            runner.run(_behind_proxy(home, command, notice, finished))
        finished.untracked = sorted(set(untracked.read_text("utf-8").splitlines()))
    return finished


async def _behind_proxy(
    home: Path, command: Sequence[str], notice: RunNotice, finished: RunResult
) -> None:
    settings, loop = load_settings(home), asyncio.get_running_loop()
    listener = listen("127.0.0.1", 0)
    host, port = listener.getsockname()
    redirection = Redirection(home, settings, f"http://{host}:{port}", finished.left_alone)
    redirected, tags = redirection.variables, parse_tags(notice.tags)
    with ExitStack() as stack:
        if server := server_in_use():
            finished.server_url = server.url
            # That server's proxy books its own calls.
            direct = (n for n, (url, _) in redirected.items() if not server.serves_url(url))
            redirected = {name: redirected[name] for name in direct}
            proxy = serving_for_team(
                home, server, redirection.settings, listener, tags, finished.proxied
            )
        else:
            journal = stack.enter_context(closing(Journal(home)))
            prices = CurrentPrices(home, settings)
            proxy = serving(redirection.settings, journal, prices, listener, tags=tags)
        environment = command_environment(home, replace(notice, redirected=redirected))
        stack.enter_context(announce_proxy(home, host, port))
        async with asyncio.timeout(None) as patience, proxy:

            def stop_waiting() -> None:
                with suppress(RuntimeError):  # It has stopped already.
                    patience.reschedule(loop.time())

            finished.status = await run_command(command, environment, stop_waiting)
            patience.reschedule(loop.time() + LAST_REPLIES_SECONDS)
            message = "Waiting for replies that the command left. Interrupt to stop at once."
            loop.call_later(1, log.warning, message)


def report_run_cost(books: AppContext, run_id: str, began: datetime) -> Report:
    tag = TAG_PREFIX + RUN_TAG
    recent = Query(by=(tag,), since=_day_before(began))
    found = (str(name) for (name,) in books.store.totals(recent))
    ids = tuple(name for name in found if f"{name}.".startswith(f"{run_id}."))
    query = replace(recent, by=("model",), where=(Filter(tag, ids),))
    found_report = build_report(books.store, query, books.prices.catalog)
    return replace(found_report, query=replace(query, since=None))


def list_rejections(books: AppContext, calls: Query, began: datetime) -> list[str | None]:
    """What the command was told each time that a limit stopped one of these calls."""
    where = (*calls.where, Filter("error", (EXCEEDED, UNPRICED)))
    query = Query(where=where, since=_day_before(began))
    return [call.usage_note for call in books.store.calls(query)]


def _day_before(began: datetime) -> date:
    """For a clock that was set back meanwhile."""
    return began.astimezone(UTC).date() - timedelta(1)
