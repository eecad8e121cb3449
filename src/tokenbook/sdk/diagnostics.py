"""The tracker never raises into the program. It says each kind of trouble once."""

import logging

from tokenbook.model.errors import TokenbookError

log = logging.getLogger("tokenbook")
_said: set[str] = set()


def warn_once(message: str, fault: BaseException | None = None) -> None:
    if message not in _said:
        _said.add(message)
        log.error("tokenbook: %s", message, exc_info=fault)


def log_error(error: Exception) -> None:
    if isinstance(error, TokenbookError):
        warn_once(str(error))
    else:
        warn_once(f"a call could not be metered ({type(error).__name__}), and goes on.", error)
