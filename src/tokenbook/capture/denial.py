"""The reply to a request that we turn down."""

from typing import NamedTuple

from tokenbook.capture.headers import CALL_ID_HEADER
from tokenbook.core.errors import Denied
from tokenbook.wire.error_shapes import error_body


class Denial(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def denial_of(denied: Denied, shape: str) -> Denial:
    headers = {"content-type": "application/json"}
    if denied.retry_seconds is not None:
        headers["retry-after"] = str(denied.retry_seconds)
    if denied.call_id:
        headers[CALL_ID_HEADER] = denied.call_id
    body = error_body(shape, denied.status, denied.code, str(denied))
    return Denial(denied.status, headers, body)
