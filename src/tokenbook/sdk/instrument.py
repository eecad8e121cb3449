"""`tokenbook.track` and `untrack`. The readers and prices load with the first HTTP library."""

import os
import sys
import threading
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tokenbook.config.home import default_home
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.errors import InputError
from tokenbook.sdk.after_import import ImportWatcher
from tokenbook.sdk.diagnostics import log_error, warn_once
from tokenbook.sdk.patches import Patches
from tokenbook.sdk.program_tags import tags_of_program

if TYPE_CHECKING:
    from tokenbook.remote.server import RemoteServer

SERVER_VARIABLE = "TOKENBOOK_SERVER"

# Each library's module, and ours that hooks it. requests and boto3 send through urllib3.
_HOOKS = {
    "httpx2": "httpx_calls",
    "httpx": "httpx_calls",
    "aiohttp": "aiohttp_calls",
    "urllib3": "urllib3_calls",
    "websockets.client": "websocket_calls",
    "threading": "tag_propagation",
    "concurrent.futures.thread": "tag_propagation",
    "concurrent.futures.process": "tag_propagation",
    "multiprocessing.pool": "tag_propagation",
    "asyncio.base_events": "tag_propagation",
    "uvloop": "tag_propagation",
}


class _Hooks:
    def __init__(self, home: Path) -> None:
        self.patches = Patches(home)
        self._watcher = ImportWatcher(tuple(_HOOKS), self._hook)
        self._watcher.start()

    def remove(self) -> None:
        self._watcher.stop()
        self.patches.undo()

    def _hook(self, library: ModuleType) -> None:
        try:
            ours = import_module(f"{__package__}.hooks.{_HOOKS[library.__name__]}")
            ours.hook(library, self.patches)
        except Exception as error:
            name = library.__name__
            warn_once(
                f"calls through this version of {name} are not tracked ({error}). Upgrade it."
            )
        _meet_server()


def _meet_server() -> None:
    """As soon as calls can be made, so that none has to wait for the server's budgets."""
    process = sys.modules.get(f"{__package__}.process")
    if (now := tracking) and now.server and (books_of := getattr(process, "tracker_state", None)):
        try:
            books_of(now.home)
        except Exception as error:  # This may be inside one of the program's imports.
            log_error(error)


class Tracking:
    """What `track()` returns. As a context manager, it is undone when the block ends."""

    def __init__(
        self, home: Path, tags: Tags, server: "RemoteServer | None", before: "Tracking | None"
    ) -> None:
        self.home, self.tags, self.server = home, tags, server
        # Only one step of history is kept by each, and only while its handle is.
        self._before = before and (before.home, before.tags, before.server)

    def flush(self) -> bool:
        """Try now to book whatever waits in memory. Returns whether nothing is left."""
        process = sys.modules.get(f"{__package__}.process")
        return process is None or bool(process.flush_journals())

    def stop(self) -> None:
        """Go back to how things were before this call of `track()`."""
        _switch_to(Tracking(*self._before, None) if self._before else None)
        if self.server:
            self.flush()

    def __enter__(self) -> "Tracking":
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<tokenbook is tracking calls into {self.server.url if self.server else self.home}>"


tracking: Tracking | None = None
_hooks: _Hooks | None = None
_switching = threading.RLock()


def _switch_to(wanted: Tracking | None) -> None:
    global tracking, _hooks  # noqa: PLW0603
    with _switching:
        tracking = wanted
        if wanted:
            _hooks = _hooks or _Hooks(wanted.home)
            _hooks.patches.home = wanted.home
        elif _hooks:
            _hooks.remove()
            _hooks = None


def track(
    *,
    server: str | None = None,
    key: str | None = None,
    allow_http: bool = False,
    fail_open: bool | None = None,
    **tags: object,
) -> Tracking:
    """Meter every LLM call that this process makes from now on, with these default tags.

    With `server` and `key`, or TOKENBOOK_SERVER and TOKENBOOK_KEY, calls are booked to a shared
    `tokenbook serve`. Calling it again adds to the default tags.
    """
    if server is None and key is None and tracking:
        chosen = tracking.server
    else:
        chosen = _server_from(server, key, allow_http)
    if chosen and fail_open is not None:
        chosen = replace(chosen, fails_open=fail_open)
    return track_into(chosen, tags_of_program(tags))


def track_into(server: "RemoteServer | None", tags: Tags) -> Tracking:
    defaults = tags.over(tracking.tags if tracking else UNTAGGED)
    wanted = Tracking(default_home(), defaults, server, tracking)
    _switch_to(wanted)
    _meet_server()
    return wanted


def _server_from(
    url: str | None = None, key: str | None = None, allow_http: bool = False
) -> "RemoteServer | None":
    # An empty argument is an error, or a variable left unset would book to a throwaway disk.
    if url is None and key is None and not os.environ.get(SERVER_VARIABLE):
        return None
    from tokenbook.remote.server import parse_remote_server

    return parse_remote_server(
        os.environ.get(SERVER_VARIABLE) if url is None else url, key, allow_http
    )


def untrack() -> None:
    """Undo `track()`. Calls that are in flight are still booked."""
    _switch_to(None)


def server_in_use() -> "RemoteServer | None":
    return tracking.server if tracking else _server_from()


def own_home() -> Path:
    return tracking.home if tracking else default_home()


def home_in_use() -> Path:
    """The home folder whose ledger has this process's calls."""
    if server := server_in_use():
        raise InputError(f"this process books to {server.url}, so its reports are made there")
    return own_home()
