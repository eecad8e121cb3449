"""Sends what is owed. Each channel has a thread of its own, so that none waits for another."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from tokenbook.alerts.alert import Alert
from tokenbook.alerts.channels import Channel, labels_of
from tokenbook.alerts.state import open_state
from tokenbook.config.service_url import ServiceUrl
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import from_ms, now_ms

_LATE_MS = 5 * 60_000
# A channel is tried at every round for this long, and then less and less often.
_EAGER_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 900

log = logging.getLogger(__name__)


class _Sender:
    def __init__(self, home: Path, channel: Channel) -> None:
        self._home, self.channel = home, channel
        self.thread: threading.Thread | None = None
        self.failure: str | None = None
        self._failing_since = self._paused_until = 0.0

    def start(self, service: ServiceUrl | None) -> None:
        if not (self.thread and self.thread.is_alive()) and time.monotonic() >= self._paused_until:
            self.thread = threading.Thread(
                target=self._run, args=[service], name="alert delivery", daemon=True
            )
            self.thread.start()

    def _run(self, service: ServiceUrl | None) -> None:
        try:
            failure = self._send_all(service)
        except LedgerError as error:
            failure = str(error).removesuffix(".")
        now = time.monotonic()
        if failure and not self.failure:
            self._failing_since = now
        if failure and failure != self.failure:
            log.error(
                "An alert did not reach %s: %s. It is kept for the next try.",
                self.channel.label,
                failure,
            )
        if failure and (down := now - self._failing_since) > _EAGER_SECONDS:
            self._paused_until = now + min(down / 5, _LONGEST_PAUSE_SECONDS)
        self.failure = failure

    def _send_all(self, service: ServiceUrl | None) -> str | None:
        with open_state(self._home, service) as state:
            while alert := state.claim(self.channel.fingerprint, now_ms()):
                failure = self.channel.send(alert.level, alert.title, _body(alert))
                state.settle(alert, self.channel.fingerprint, now_ms(), failure)
                if failure:
                    return failure
        return None


def _body(alert: Alert) -> str:
    if now_ms() - alert.time_ms < _LATE_MS:
        return alert.body
    return f"{alert.body}\nThis was raised at {from_ms(alert.time_ms):%Y-%m-%d %H:%M} UTC."


class Courier:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._senders: dict[str, _Sender] = {}

    def dispatch(self, channels: Sequence[Channel], service: ServiceUrl | None = None) -> None:
        """Start sending to each channel that is owed something, and return at once."""
        with open_state(self._home, service) as state:
            owed = state.route(labels_of(channels), now_ms())
        for channel in channels:
            if channel.fingerprint in owed:
                new = _Sender(self._home, channel)
                self._senders.setdefault(channel.fingerprint, new).start(service)

    def wait(self) -> bool:
        """Whether all that was started has been delivered."""
        for sender in self._senders.values():
            if sender.thread:
                sender.thread.join()
        return not any(sender.failure for sender in self._senders.values())
