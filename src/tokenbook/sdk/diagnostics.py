"""Logs the tracker's problems, since it must never raise into the tracked program."""

import logging

from tokenbook.model.errors import TokenbookError

log = logging.getLogger("tokenbook")
_logged: set[str] = set()


def warn_once(message: str, cause: BaseException | None = None) -> None:
    """Log the message, unless this process has logged the same text before."""
    if message not in _logged:
        _logged.add(message)
        log.error("tokenbook: %s", message, exc_info=cause)


def log_error(error: Exception) -> None:
    """Log an error that the tracker has caught. An unexpected one gets a traceback."""
    if isinstance(error, TokenbookError):
        warn_once(str(error))
    else:
        kind = type(error).__name__
        warn_once(f"a call could not be metered ({kind}), but it was not interrupted.", error)
