"""Sends alerts through Apprise, with one thread for each channel so that none delays another."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenbook.alerts.alert import AlertLevel
from tokenbook.alerts.state import open_state
from tokenbook.config.sections import AlertSettings
from tokenbook.config.service_url import ServiceUrl
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import from_ms, now_ms

# With Apprise's default of four seconds, a slow webhook would get every alert repeatedly.
_READ_SECONDS = 20
_APPRISE_TYPES = {"info": "info", "warning": "warning", "critical": "failure"}
_LATE_MS = 5 * 60_000
# A failing channel is retried at every round for this long, and then less and less often.
_BACKOFF_AFTER_SECONDS = 300
_MAX_PAUSE_SECONDS = 900

# Chat services interpret markup even in plain text, and each has its own escapes. A look-alike
# character is safe in all of them: the full-width form, or the one dot leader for a full stop.
_LOOK_ALIKES = {code: code + 0xFEE0 for code in range(128)} | {ord("."): 0x2024}
_MARKUP = re.compile(
    r"""
    [@<>&*`~|\#\[\]\\{}]
    | (?<![^\W_])_ | _(?![^\W_])     # Emphasis, but not inside a word.
    | :(?=[^\s\d]) | :(?=\d+:)       # A link's scheme, or an emoji.
    | (?<!\w)/                       # A bot's command.
    | \.(?=[^\W\d_]{2}) | \.(?=\d+\.\d+\.\d)  # A host name, which would become a link.
    """,
    re.VERBOSE,
)

log = logging.getLogger(__name__)


def neutralize_markup(text: str) -> str:
    """Replace every character that could mention someone, make a link or format the text."""
    return _MARKUP.sub(lambda match: match[0].translate(_LOOK_ALIKES), text)


class Channel:
    """One notification URL. The URL holds credentials, so it never leaves this class."""

    def __init__(self, url: str, number: int) -> None:
        self._url = url
        self.fingerprint = hashlib.sha256(url.encode()).hexdigest()[:12]
        self.label = f"{url.partition(':')[0].lower()} #{number}"

    def send(self, level: AlertLevel, title: str, body: str) -> str | None:
        """Return None if the alert was delivered, or else the reason why it was not."""
        try:
            return self._send(level, title, body)
        except Exception as error:  # Its message may quote the URL.
            return f"Apprise failed with {type(error).__name__}"

    def _send(self, level: AlertLevel, title: str, body: str) -> str | None:
        import apprise  # Slow to import, and most checks send nothing.

        for library in ("apprise", "urllib3"):  # Their logs quote all or part of the URL.
            logging.getLogger(library).propagate = False
        # Otherwise Apprise names itself as the sender and links to its logo.
        asset = apprise.AppriseAsset(app_id="tokenbook", app_desc="tokenbook", image_url_mask="")
        service = apprise.Apprise.instantiate(self._url, asset=asset)
        if service is None:
            return "Apprise cannot use this URL"
        if "rto=" not in self._url:
            service.socket_read_timeout = max(service.socket_read_timeout, _READ_SECONDS)
        notifier, kind = apprise.Apprise(service, asset=asset), _APPRISE_TYPES[level]
        title, body = neutralize_markup(title), neutralize_markup(body)
        with notifier.notify(body, title, kind, body_format=apprise.NotifyFormat.TEXT) as result:
            return None if result else _describe_failure(entry.message for entry in result.logs())


def configured_channels(settings: AlertSettings) -> list[Channel]:
    urls = settings.notify
    return [Channel(url, urls.index(url) + 1) for url in dict.fromkeys(urls)]


def channel_labels(channels: Iterable[Channel]) -> dict[str, str]:
    return {channel.fingerprint: channel.label for channel in channels}


def _describe_failure(messages: Iterable[str]) -> str:
    """Summarize Apprise's messages without quoting them, since they may contain the URL."""
    text = " ".join(messages)
    if status := re.search(r"\berror=([1-5]\d\d)\b", text):
        return f"it answered HTTP {status[1]}"
    if re.search("connection|timed out", text, re.IGNORECASE):
        return "the connection failed"
    return "it did not accept the message"


class _ChannelSender:
    def __init__(self, home: Path, channel: Channel) -> None:
        self._home, self._channel = home, channel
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
            message = "An alert did not reach %s: %s. It is kept for the next try."
            log.error(message, self._channel.label, failure)
        if failure and (down := now - self._failing_since) > _BACKOFF_AFTER_SECONDS:
            self._paused_until = now + min(down / 5, _MAX_PAUSE_SECONDS)
        self.failure = failure

    def _send_all(self, service: ServiceUrl | None) -> str | None:
        with open_state(self._home, service) as state:
            while alert := state.claim(self._channel.fingerprint, now_ms()):
                body = alert.body
                if now_ms() - alert.time_ms >= _LATE_MS:
                    body += f"\nThis was raised at {from_ms(alert.time_ms):%Y-%m-%d %H:%M} UTC."
                failure = self._channel.send(alert.level, alert.title, body)
                state.record_delivery(alert, self._channel.fingerprint, now_ms(), failure)
                if failure:
                    return failure
        return None


class AlertDispatcher:
    """Delivers recorded alerts in the background, and backs off from channels that fail."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._senders: dict[str, _ChannelSender] = {}

    def dispatch(self, channels: Sequence[Channel], service: ServiceUrl | None = None) -> None:
        """Start sending to each channel that has undelivered alerts, and return at once."""
        with open_state(self._home, service) as state:
            due = state.assign_channels(channel_labels(channels), now_ms())
        for channel in channels:
            if channel.fingerprint in due:
                new = _ChannelSender(self._home, channel)
                self._senders.setdefault(channel.fingerprint, new).start(service)

    def wait(self) -> bool:
        """Wait for the senders, and return whether they delivered everything."""
        for sender in self._senders.values():
            if sender.thread:
                sender.thread.join()
        return not any(sender.failure for sender in self._senders.values())
