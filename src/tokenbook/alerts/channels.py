"""Where alerts go. This is the one module that sees a notify URL, and none leaves it."""

import hashlib
import logging
import re
from collections.abc import Iterable

from tokenbook.alerts.alert import Level
from tokenbook.alerts.text import inert
from tokenbook.config.sections import AlertSettings

# Apprise waits four, and a slower webhook would be sent every alert again and again.
_READ_SECONDS = 20
_TYPES = {"info": "info", "warning": "warning", "critical": "failure"}


class Channel:
    def __init__(self, url: str, number: int) -> None:
        self._url = url
        self.fingerprint = hashlib.sha256(url.encode()).hexdigest()[:12]
        self.label = f"{url.partition(':')[0].lower()} #{number}"

    def send(self, level: Level, title: str, body: str) -> str | None:
        """None once it is delivered, or else why not."""
        try:
            return self._send(level, title, body)
        except Exception as error:  # Its message may quote the URL.
            return f"Apprise failed with {type(error).__name__}"

    def _send(self, level: Level, title: str, body: str) -> str | None:
        import apprise  # Slow to import, and most checks send nothing.

        _hush("apprise", "urllib3")
        # Or it would name Apprise as the sender, and link to its logo.
        asset = apprise.AppriseAsset(app_id="tokenbook", app_desc="tokenbook", image_url_mask="")
        service = apprise.Apprise.instantiate(self._url, asset=asset)
        if service is None:
            return "Apprise cannot use this URL"
        if "rto=" not in self._url:
            service.socket_read_timeout = max(service.socket_read_timeout, _READ_SECONDS)
        with apprise.Apprise(service, asset=asset).notify(
            inert(body), inert(title), _TYPES[level], body_format=apprise.NotifyFormat.TEXT
        ) as result:
            return None if result else _reason(entry.message for entry in result.logs())


def channels_of(settings: AlertSettings) -> list[Channel]:
    urls = settings.notify
    return [Channel(url, urls.index(url) + 1) for url in dict.fromkeys(urls)]


def labels_of(channels: Iterable[Channel]) -> dict[str, str]:
    return {channel.fingerprint: channel.label for channel in channels}


def _hush(*libraries: str) -> None:
    """Their logs quote URLs, in whole or in part."""
    for logger in map(logging.getLogger, libraries):
        logger.propagate = False


def _reason(messages: Iterable[str]) -> str:
    """In our own words, for the same reason."""
    said = " ".join(messages)
    if status := re.search(r"\berror=([1-5]\d\d)\b", said):
        return f"it answered HTTP {status[1]}"
    if re.search("connection|timed out", said, re.IGNORECASE):
        return "the connection failed"
    return "it did not accept the message"
