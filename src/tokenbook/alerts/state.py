"""What has been told, and to which channels. Any number of processes may share it."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from tokenbook.alerts.alert import Alert, PendingAlert
from tokenbook.config.home import make_private_folder
from tokenbook.config.service_url import ServiceUrl
from tokenbook.config.settings import Settings
from tokenbook.ledger.retention.erasure import ERASED
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import HOUR_MS

STATE_FILE = "alerts.db"
# After this long, a sender that has not reported is taken for dead.
CLAIM_MS = 2 * 60_000

# Fingerprints, with their labels.
Channels = Mapping[str, str]


class AlertState(Protocol):
    def take_turn(self, holder: object, length_ms: int) -> bool:
        """Whether to run the rules. It only spares the ledger: no fact is told twice without it.

        The turn is kept for `length_ms`, and so 0 gives it up.
        """

    def last_check_ms(self) -> int | None: ...

    def note_check(self, now_ms: int) -> None: ...

    def untold(self, facts: Iterable[str], now_ms: int) -> set[str]: ...

    def record(
        self, finding: PendingAlert, channels: Channels, now_ms: int, burst: int
    ) -> Alert | None:
        """None if some of it has been told, or its subject has to wait. Nothing is kept then."""

    def route(self, channels: Channels, now_ms: int) -> set[str]:
        """Returns the channels that are owed something.

        They take over what was owed to a URL that is gone, since it may have been corrected, and
        the last day's alerts that were raised with no channel at all.
        """

    def claim(self, channel: str, now_ms: int) -> Alert | None:
        """The next alert to send there; None while another process is sending one."""

    def settle(self, alert: Alert, channel: str, now_ms: int, failure: str | None) -> None: ...

    def history(self, newest: int) -> list[Alert]: ...

    def purge(self, is_unwanted: Callable[[str], bool]) -> None:
        """Forget the facts, and blank the lines of alerts, that are unwanted."""


def must_wait(times_ms: Sequence[int], now_ms: int, burst: int) -> bool:
    """`times_ms` are those of a subject's alerts in the last day."""
    return len(times_ms) >= burst and max(times_ms, default=0) > now_ms - HOUR_MS


def cleared(text: str, is_unwanted: Callable[[str], bool]) -> str:
    return "\n".join(ERASED if is_unwanted(line) else line for line in text.split("\n"))


@contextmanager
def open_state(home: Path, service: ServiceUrl | None = None) -> Iterator[AlertState]:
    """`service` is the settings' `counters_service`."""
    if service:
        service.require_client()
        from tokenbook.alerts.valkey_state import ValkeyAlertState
        from tokenbook.budgets.valkey.connection import as_ledger_errors

        with as_ledger_errors(service), closing(ValkeyAlertState(service)) as shared:
            yield shared
        return
    from tokenbook.alerts.file_state import FileAlertState

    path = home / STATE_FILE
    try:
        make_private_folder(home)
        with closing(FileAlertState(path)) as state:
            yield state
    except (sqlite3.Error, OSError) as error:
        raise LedgerError(f"The alerts' state in {path} cannot be used: {error}.") from error


def alert_history(home: Path, newest: int = 50, service: ServiceUrl | None = None) -> list[Alert]:
    """The latest alerts, newest first."""
    if not (service or (home / STATE_FILE).exists()):
        return []
    with open_state(home, service) as state:
        return state.history(newest)


def purge_alerts(home: Path, settings: Settings, is_unwanted: Callable[[str], bool]) -> None:
    # The file may be from before `counters` was set.
    if (home / STATE_FILE).exists():
        with open_state(home) as state:
            state.purge(is_unwanted)
    if service := settings.counters_service:
        with open_state(home, service) as state:
            state.purge(is_unwanted)
