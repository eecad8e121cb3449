"""Warns a tracked program of budgets that are near their limits, and has due alerts sent."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenbook.config.loading import load_settings
from tokenbook.ledger.journal import JOURNAL_FOLDER
from tokenbook.model.errors import TokenbookError
from tokenbook.sdk.buffered_journal import start_thread

# The pause before each check doubles while calls keep coming, from the first to the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 60
_RUN_PAUSE_SECONDS = 15
# `run` checks for all of its processes, and its summary has the warnings.
_is_under_run = "TOKENBOOK_RUN" in os.environ

log = logging.getLogger("tokenbook")


class BudgetWatch:
    """Checks shortly after calls end, and when the process exits. It never raises."""

    _run_check: Callable[[Path], list[str]] | None = None

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self.reset()

    def reset(self) -> None:
        # The home folder that has calls which no finished check has seen.
        self._home: Path | None = None
        self._results, self._is_running, self._pause = 0, False, _FIRST_PAUSE_SECONDS

    def note_result(self, home: Path) -> None:
        if _is_under_run:
            return
        self._home = home
        self._results += 1
        if not self._is_running:
            self._is_running = True
            # It is not left to the thread, since a fork during an import can hang the child.
            with suppress(Exception):
                from tokenbook.services.budget_check import run_budget_check

                self._run_check = run_budget_check
            start_thread(self._check_while_busy)

    def _check_while_busy(self) -> None:
        while self._home:
            time.sleep(self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self.check()
        self._is_running = False

    def check(self) -> None:
        home, results = self._home, self._results
        try:
            if home and self._run_check and home.is_dir():
                warnings = self._run_check(home)
                for warning in warnings if home == self._home else ():  # It may have moved on.
                    self._warn(warning)
        except Exception as error:
            self._warn(f"budgets could not be checked: {error}")
        if results == self._results:
            self._home = None

    def _warn(self, warning: str) -> None:
        """Say once that a budget is near its limit, and once that it is past it."""
        if (subject := warning.rpartition(": ")[0]) not in self._warned:
            self._warned.add(subject)
            log.warning("tokenbook: %s", warning)


process_watch = BudgetWatch()
# This runs after the exit handlers that are registered later, which end the open calls.
atexit.register(process_watch.check)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process_watch.reset)


@contextmanager
def sending_alerts(home: Path) -> Iterator[None]:
    """While `run`'s command runs, have alerts checked and sent whenever the journals have grown."""
    has_ended = threading.Event()

    def repeat() -> None:
        checked: dict[Path, int] = {}
        while not has_ended.wait(_RUN_PAUSE_SECONDS):
            with suppress(OSError, TokenbookError):
                files = (home / JOURNAL_FOLDER).glob("*.jsonl")
                sizes = {file: file.stat().st_size for file in files}
                if sizes != checked and load_settings(home).has_channels:
                    from tokenbook.services.budget_check import run_budget_check

                    run_budget_check(home, may_wait=False)
                checked = sizes

    start_thread(repeat)
    try:
        yield
    finally:
        has_ended.set()
