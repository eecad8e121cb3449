"""What every hook shares. It is light to import: the rest loads with the first request."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from tokenbook.capture.tracker.patches import Patches
from tokenbook.capture.tracker.trouble import report

if TYPE_CHECKING:
    from tokenbook.capture.tracker.attempt import Attempt

# One library can be another's transport, and only the outer one meters.
is_sending: ContextVar[bool] = ContextVar("tokenbook_is_sending", default=False)


def attempt_for(
    patches: Patches, begin: Callable[..., "Attempt | None"], *request: Any
) -> "Attempt | None":
    if not patches.are_active or is_sending.get():
        return None
    try:
        return begin(*request)
    except Exception as error:
        report(error)
        return None
