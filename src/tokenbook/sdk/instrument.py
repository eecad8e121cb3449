"""`tokenbook.track` and `untrack`: install and remove the hooks on HTTP libraries.

No HTTP library is imported here. Each is hooked when the program imports it, and the response
readers and prices load with the first one.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tokenbook.config.home import default_home
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.sdk.code_location import add_app_package
from tokenbook.sdk.diagnostics import log_error, warn_once
from tokenbook.sdk.tag_scope import parse_program_tags

if TYPE_CHECKING:
    from decimal import Decimal

    from tokenbook.remote.server import RemoteServer
    from tokenbook.sdk.process_spend import ProcessSpend
    from tokenbook.sdk.state import TrackerState

SERVER_VARIABLE = "TOKENBOOK_SERVER"

# The module in `hooks/` for each library that sends calls. requests and boto3 use urllib3.
_CALL_HOOKS = {
    "httpx2": "httpx_calls",
    "httpx": "httpx_calls",
    "httpcore2": "httpcore_calls",
    "httpcore": "httpcore_calls",
    "aiohttp": "aiohttp_calls",
    "urllib3": "urllib3_calls",
    "websockets.client": "websocket_calls",
    "lm15.transports": "lm15_calls",
    "dspy._vendor.lm15.transports": "lm15_calls",
}
_HOOKS = _CALL_HOOKS | {
    "http.client": "http_client_calls",
    "vcr.cassette": "recordings",
    "ssl": "unseen_calls",
    "grpc._channel": "unseen_calls",
    "grpc.aio._channel": "unseen_calls",
    "curl_cffi.curl": "unseen_calls",
    "litellm.rust_bridge.runtime": "unseen_calls",
    "threading": "tag_propagation",
    "concurrent.futures.thread": "tag_propagation",
    "concurrent.futures.process": "tag_propagation",
    "multiprocessing.pool": "tag_propagation",
    "asyncio.base_events": "tag_propagation",
    "uvloop": "tag_propagation",
    "anyio.to_thread": "tag_propagation",
    "gevent": "tag_propagation",
    "langchain_core.runnables.config": "agent_frameworks",
    "langchain_core.tools.base": "agent_frameworks",
    "langgraph._internal._runnable": "agent_frameworks",
    "agents.tracing.scope": "agent_frameworks",
    "pydantic_ai._run_context": "agent_frameworks",
    "pydantic_ai.toolsets.function": "agent_frameworks",
    "starlette.routing": "web_frameworks",
    "starlette.background": "web_frameworks",
    "fastapi.routing": "web_frameworks",
    "flask": "web_frameworks",
    "django.core.handlers.base": "web_frameworks",
}

Method = Callable[..., Any]
# wrapt passes the bound method, its instance, and the positional and keyword arguments.
Wrapper = Callable[[Method, Any, tuple[Any, ...], dict[str, Any]], Any]


class _NotifyingLoader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


class Patches:
    """Wraps methods of other libraries as they are imported, and can restore them.

    It sees imports as a finder in `sys.meta_path`. wrapt has import hooks too, but they need wrapt
    loaded at start and cannot be removed again.
    """

    def __init__(self, home: Path | None, hooks: dict[str, str] = _HOOKS) -> None:
        self._hooks = hooks
        # None while nothing is tracked. The hooks then only pass tags on to a proxy.
        self.home = home
        # False after `remove`. A wrapper that cannot be removed then passes calls straight through.
        self.is_installed = True
        self._undo: dict[tuple[type, str], Callable[[], None]] = {}
        # Another library's finder may call every finder in turn, and so call this one again.
        self._finding: set[str] = set()
        sys.meta_path.insert(0, self)
        for name in hooks:
            if sys.modules.get(name):
                __import__(name)  # This waits if another thread is still importing it.
                self._hook(name, sys.modules[name])

    def wrap(self, owner: type, name: str, wrapper: Wrapper) -> None:
        """Wrap a method with wrapt, which passes it to `wrapper` already bound."""
        import wrapt  # This imports asyncio, and takes as long as the rest of `track()`.

        def undo() -> None:
            # This fails if another library has put a plain function around the wrapper.
            with suppress(wrapt.WrapperNotOutermostError):
                wrapt.unwrap_object(owner, name, handle, missing_ok=True)

        if (owner, name) not in self._undo:  # httpx can be an alias of httpx2.
            handle = wrapt.wrap_function_wrapper(owner, name, wrapper)
            self._undo[owner, name] = undo

    def decorate(self, owner: Any, name: str, decorator: Callable[[Method], Method]) -> None:
        """Wrap a method with a plain function, which can be pickled and weakly referenced."""
        original, own = getattr(owner, name), vars(owner).get(name)
        function = wraps(original)(decorator(original))

        def undo() -> None:
            if vars(owner).get(name) is not function:
                return
            if own:
                setattr(owner, name, own)
            else:  # It was inherited.
                delattr(owner, name)

        self.add(owner, name, partial(setattr, owner, name, function), undo)

    def add(self, owner: type, name: str, do: Callable[[], None], undo: Callable[[], None]) -> None:
        """Make a change of another kind, once."""
        if self._undo.setdefault((owner, name), undo) is undo:
            do()

    def remove(self) -> None:
        self.home, self.is_installed = None, False
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        for undo in list(self._undo.values()):
            undo()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._hooks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            loader: Any = _NotifyingLoader(spec.loader, partial(self._hook, name))
            spec.loader = loader
        return spec

    def _hook(self, name: str, library: ModuleType) -> None:
        try:
            import_module(f"{__package__}.hooks.{self._hooks[name]}").hook(library, self)
        except Exception as error:
            problem = f"calls through this version of {name} are not tracked"
            warn_once(f"{problem} ({error}). Upgrade it.")
        # wrapt imports asyncio, and connecting then could import a library before wrapt is ready.
        if name in _CALL_HOOKS:
            _connect_to_server()


def _connect_to_server() -> None:
    """Connect as soon as calls are possible, so that none has to wait for the server's budgets."""
    process = sys.modules.get(f"{__package__}.process")
    if (now := tracking) and now.server and (get_state := getattr(process, "tracker_state", None)):
        try:
            get_state(now.home)
        except Exception as error:  # This may be running inside one of the program's imports.
            log_error(error)


def _send_leftovers(home: Path, server: "RemoteServer") -> None:
    """Deliver what earlier processes left in the spool, if this one has not been in touch yet."""
    try:
        if server.may_have_spooled(home):
            import_module(f"{__package__}.process").send_leftovers(home, server)
    except Exception as error:
        log_error(error)


@cache
def _send_leftovers_at_exit(home: Path, server: "RemoteServer") -> None:
    atexit.register(_send_leftovers, home, server)


class TrackingPeriod:
    """The time from `track()` until tracking stops, which further calls of `track()` continue."""

    spent: "ProcessSpend"

    def __getattr__(self, name: str) -> Any:
        """`spent` loads with the first call, so that `track()` stays quick."""
        if name != "spent":
            raise AttributeError(name)
        from tokenbook.sdk.process_spend import ProcessSpend

        return vars(self).setdefault(name, ProcessSpend())


class Tracking:
    """The handle that `track()` returns. As a context manager, it stops at the block's end."""

    def __init__(
        self, home: Path, tags: Tags, server: "RemoteServer | None", previous: "Tracking | None"
    ) -> None:
        self.home, self.tags, self.server = home, tags, server
        # Keep the values and not the handle, so that repeated calls do not build a chain.
        self._previous = previous and (previous.home, previous.tags, previous.server)
        self.period = _period or TrackingPeriod()
        # The first call sets this, so that later ones need not look it up.
        self.state: TrackerState | None = None

    @property
    def spent(self) -> "ProcessSpend":
        """What this process has spent since tracking began. It keeps up with later calls."""
        return self.period.spent

    @property
    def cost_usd(self) -> "Decimal | None":
        return self.spent.cost_usd

    def flush(self) -> bool:
        """Try to write or send the records that are waiting. Returns whether none are left."""
        if self.server:
            _send_leftovers(self.home, self.server)
        process = sys.modules.get(f"{__package__}.process")
        return process is None or bool(process.flush_journals())

    def stop(self) -> None:
        """Restore the tracking that was in effect before this call of `track()`."""
        _set_tracking(Tracking(*self._previous, None) if self._previous else None)
        if self.server:
            self.flush()

    def __enter__(self) -> "Tracking":
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        place = self.server.url if self.server else self.home
        return f"<tokenbook is tracking calls into {place}: {self.spent} so far>"


tracking: Tracking | None = None
# Whether the program has used `tags`, so that the hooks are needed even with no tracking.
forwards_tags = False
_patches: Patches | None = None
_period: TrackingPeriod | None = None
_lock = threading.RLock()
_own_jobs: set[str] = set()


def _set_tracking(new: Tracking | None) -> None:
    global tracking, _patches, _period  # noqa: PLW0603
    with _lock:
        tracking, _period = new, new.period if new else None
        if new or forwards_tags:
            home = new.home if new else None
            _patches = _patches or Patches(home)
            _patches.home = home
        elif _patches:
            _patches.remove()
            _patches = None


def forward_tags() -> None:
    """Install the hooks, so that a call to a tokenbook proxy takes the program's tags with it."""
    global forwards_tags  # noqa: PLW0603
    with _lock:
        forwards_tags = True
        _set_tracking(tracking)


def track(
    *,
    server: str | None = None,
    key: str | None = None,
    allow_http: bool = False,
    fail_open: bool | None = None,
    **tags: object,
) -> Tracking:
    """Meter every LLM call that this process makes from now on, with these default tags.

    With `server` and `key`, or TOKENBOOK_SERVER and TOKENBOOK_KEY, calls are recorded on a shared
    `tokenbook serve`. Calling it again adds to the default tags, and a new `limit_usd` replaces the
    old one and keeps what has been spent.
    """
    add_app_package(sys._getframe(1).f_globals.get("__name__", ""))
    if server is None and key is None and tracking:
        chosen = tracking.server
    else:
        chosen = _parse_server(server, key, allow_http)
    if chosen and fail_open is not None:
        chosen = replace(chosen, fails_open=fail_open)
    defaults = parse_program_tags(tags)
    if defaults.limits:
        (limit,), own_job = (
            defaults.limits.values(),
            _own_job(tracking.tags if tracking else UNTAGGED),
        )
        defaults = replace(defaults, limits={own_job: limit})
    return start_tracking(chosen, defaults)


def _own_job(current: Tags) -> str:
    """The id of the job that `track()` limits. One that `run` has started is not the program's."""
    own = (job for job in current.limits if job in _own_jobs)
    _own_jobs.add(job := next(own, None) or os.urandom(8).hex())
    return job


def start_tracking(server: "RemoteServer | None", tags: Tags) -> Tracking:
    defaults = tags.over(tracking.tags if tracking else UNTAGGED)
    defaults = replace(defaults, limits=defaults.limits | tags.limits) if tags.limits else defaults
    new = Tracking(default_home(), defaults, server, tracking)
    _set_tracking(new)
    if server:
        _send_leftovers_at_exit(new.home, server)
    _connect_to_server()
    return new


def _parse_server(
    url: str | None = None, key: str | None = None, allow_http: bool = False
) -> "RemoteServer | None":
    # An empty argument must fail, or an unset variable would quietly keep the records local.
    if url is None and key is None and not os.environ.get(SERVER_VARIABLE):
        return None
    from tokenbook.remote.server import parse_remote_server

    url = os.environ.get(SERVER_VARIABLE) if url is None else url
    return parse_remote_server(url, key, allow_http)


def untrack() -> None:
    """Undo `track()`. Calls that are in flight are still recorded."""
    _set_tracking(None)


def tracking_period() -> TrackingPeriod | None:
    """Stays the same from `track()` until tracking stops, and is None while nothing is tracked."""
    return _period


def tracked_server() -> "RemoteServer | None":
    return tracking.server if tracking else _parse_server()


def tracked_home() -> Path:
    return tracking.home if tracking else default_home()
