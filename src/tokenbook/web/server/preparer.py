"""Prepares the pages in a process of its own, which shares no interpreter lock with them."""

import multiprocessing
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from tokenbook.keys.roles import OWNER
from tokenbook.model.errors import TokenbookError
from tokenbook.services.context import SettingsCache
from tokenbook.services.dashboard.preparation import PreparationSchedule, prepare_pages
from tokenbook.web.server.children import become_background_child

_NICENESS, _ROUND_SECONDS = 19, 15


def keep_prepared(home: Path, page_shown: threading.Event) -> None:
    """Run for ever, in a thread. A fault is left for the pages to report."""
    schedule = PreparationSchedule(home)
    while True:
        with suppress(TokenbookError, OSError):
            if schedule.is_due(page_shown.is_set()):
                spawn = multiprocessing.get_context("spawn")
                process = spawn.Process(target=_prepare, args=(home,), daemon=True)
                process.start()
                process.join()
        time.sleep(_ROUND_SECONDS)


def _prepare(home: Path) -> None:
    become_background_child(_NICENESS)
    with suppress(TokenbookError):
        prepare_pages(partial(SettingsCache(home).open_snapshot, OWNER))
