"""Translation errors, and providers' error responses converted to OpenAI's format."""

import math
import re
from typing import Any

import msgspec

from tokenbook.model.errors import InputError, TokenbookError
from tokenbook.translate.chat import ANY_JSON
from tokenbook.wire.decoding import BAD_JSON, decode


class Untranslatable(InputError):
    """The request cannot be translated. `param` is the path of the offending field."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(param, problem)
        self.param, self.problem = param, problem

    def __str__(self) -> str:
        return f"`{self.param}` {self.problem}"

    def inside(self, parent: str) -> "Untranslatable":
        """Prefix the path. Doing so while the error propagates costs valid requests nothing."""
        return Untranslatable(f"{parent}.{self.param}" if self.param else parent, self.problem)


class FailedReply(TokenbookError):
    """The response is an error from the provider, is incomplete, or cannot be read."""

    def __init__(self, message: str, status: int, code: str | None) -> None:
        super().__init__(message, status, code)
        self.message, self.status, self.code = message, status, code

    def __str__(self) -> str:
        return self.message


# The exceptions that reading a response of the wrong shape can raise.
SHAPE_ERRORS = (*BAD_JSON, TypeError, LookupError, AttributeError)

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_STATUSES = {kind: status for status, kind in _TYPES.items()} | {
    "invalid_request_error": 400,
    "request_too_large": 413,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
# Agents shorten their history when they see OpenAI's error code for a context overflow.
_is_context_overflow = re.compile(r"prompt is too long|The input token count .{0,20}exceeds").match
# Google quotes a suspended key in full, and the message ends up in logs.
_QUOTED_KEY = re.compile(r"(?<=api_key:)[\w.-]+")
_RETRY_DELAY = re.compile(rb'"retryDelay"\s*:\s*"(\d{1,9}(?:\.\d{1,9})?)s"')


def unreadable_response(why: str) -> FailedReply:
    return FailedReply(f"tokenbook: the provider's response {why}.", 502, "bad_upstream_reply")


def incomplete_stream() -> FailedReply:
    message = "tokenbook: the provider's stream ended before the response was complete."
    return FailedReply(message, 502, "incomplete_stream")


def provider_error(error: Any, status: int | None = None) -> FailedReply:
    """Convert either provider's `error` object. With no `status`, infer one from the object."""
    fields = error if isinstance(error, dict) else {"message": error}
    name = fields.get("status") or fields.get("type")
    name = name if isinstance(name, str) else None
    if status is None:
        code = fields.get("code")
        status = code if isinstance(code, int) and 400 <= code < 600 else None
        status = status or _STATUSES.get(name or "", 502)
    message = fields.get("message")
    if not isinstance(message, str) or not message:
        message = f"tokenbook: the provider failed with status {status}, and gave no message."
    message = _QUOTED_KEY.sub("...", message)
    name = "context_length_exceeded" if _is_context_overflow(message) else name
    return FailedReply(message, status, name)


def find_error(body: bytes, status: int | None = None) -> FailedReply | None:
    try:
        document = decode(ANY_JSON, body)
    except BAD_JSON:
        return None
    # Gemini wraps the error in an array if the response would have been a streamed array.
    if isinstance(document, list) and document:
        document = document[0]
    if not isinstance(document, dict) or not (status or document.get("error")):
        return None
    return provider_error(document.get("error") or document, status)


def http_error(status: int, body: bytes) -> FailedReply:
    if not 400 <= status < 600:
        return unreadable_response(f"has the unexpected status {status}")
    # A gateway's error page is never quoted, because it may repeat the request's headers.
    return find_error(body, status) or provider_error(None, status)


def error_json(failure: FailedReply) -> bytes:
    default = "invalid_request_error" if failure.status < 500 else "server_error"
    kind = _TYPES.get(failure.status, default)
    error = {"message": failure.message, "type": kind, "param": None, "code": failure.code}
    return msgspec.json.encode({"error": error})


def retry_after(body: bytes) -> str | None:
    """Return a `Retry-After` value for a Gemini error, which gives its delay in the body."""
    match = _RETRY_DELAY.search(body)
    return str(math.ceil(float(match[1]))) if match else None
