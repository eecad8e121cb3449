"""The reply to a request that we turn down, and its record."""

from typing import NamedTuple

from msgspec.structs import replace

from tokenbook.metering.headers import CALL_ID_HEADER
from tokenbook.model.call import FIRST_RESULT, Call
from tokenbook.model.errors import Rejection
from tokenbook.wire.error_shapes import error_body


class Denial(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def denial_of(denied: Rejection, shape: str) -> Denial:
    headers = {"content-type": "application/json"}
    if denied.retry_seconds is not None:
        headers["retry-after"] = str(denied.retry_seconds)
    if denied.call_id:
        headers[CALL_ID_HEADER] = denied.call_id
    body = error_body(shape, denied.status, denied.code, str(denied))
    return Denial(denied.status, headers, body)


def turned_down(start: Call, denied: Rejection) -> Call:
    """The result of a call that a limit did not let through."""
    return replace(
        start,
        revision=FIRST_RESULT,
        writer=None,
        held_nanos=None,
        status=denied.status,
        error=denied.code,
        usage_status="none",
        usage_note=str(denied),
        cost_nanos=0,
        cost_status="priced",
    )
