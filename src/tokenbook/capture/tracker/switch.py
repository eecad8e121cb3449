"""`tokenbook.track` and `untrack`. The readers and prices load with the first HTTP library."""

import threading
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tokenbook.capture.tags import UNTAGGED, Tags
from tokenbook.capture.tracker.after_import import ImportWatcher
from tokenbook.capture.tracker.patches import Patches
from tokenbook.capture.tracker.program_tags import tags_of_program
from tokenbook.capture.tracker.trouble import say_once
from tokenbook.core.home import default_home

# Each library's module, and ours that hooks it. requests and boto3 send through urllib3.
_HOOKS = {
    "httpx2": "httpx_calls",
    "httpx": "httpx_calls",
    "aiohttp": "aiohttp_calls",
    "urllib3": "urllib3_calls",
    "websockets.client": "websocket_calls",
    "threading": "carried_tags",
    "concurrent.futures.thread": "carried_tags",
    "concurrent.futures.process": "carried_tags",
    "multiprocessing.pool": "carried_tags",
    "asyncio.base_events": "carried_tags",
    "uvloop": "carried_tags",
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
            ours = import_module(f"{__package__}.clients.{_HOOKS[library.__name__]}")
            ours.hook(library, self.patches)
        except Exception as error:
            name = library.__name__
            say_once(f"calls through this version of {name} are not tracked ({error}). Upgrade it.")


class Tracking:
    """What `track()` returns. As a context manager, it is undone when the block ends."""

    def __init__(self, home: Path, tags: Tags, before: "Tracking | None") -> None:
        self.home, self.tags = home, tags
        # Only one step of history is kept by each, and only while its handle is.
        self._before = before and (before.home, before.tags)

    def stop(self) -> None:
        """Go back to how things were before this call of `track()`."""
        _switch_to(Tracking(*self._before, None) if self._before else None)

    def __enter__(self) -> "Tracking":
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<tokenbook is tracking calls into {self.home}>"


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


def track(**tags: object) -> Tracking:
    """Meter every LLM call that this process makes from now on, with these default tags.

    Calling it again only adds to the default tags.
    """
    defaults = tags_of_program(tags).over(tracking.tags if tracking else UNTAGGED)
    wanted = Tracking(default_home(), defaults, tracking)
    _switch_to(wanted)
    return wanted


def untrack() -> None:
    """Undo `track()`. Calls that are in flight are still booked."""
    _switch_to(None)


def home_in_use() -> Path:
    return tracking.home if tracking else default_home()
