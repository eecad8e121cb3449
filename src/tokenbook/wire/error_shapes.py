"""Errors of our own, in the shape that each provider's SDKs can read."""

import msgspec

_ANTHROPIC_TYPES = {400: "invalid_request_error", 404: "not_found_error", 413: "request_too_large"}
_GOOGLE_STATUSES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 413: "INVALID_ARGUMENT"}


def error_body(shape: str, status: int, code: str, message: str, param: str | None = None) -> bytes:
    message = f"tokenbook: {message}"
    body: dict[str, object]
    if shape == "anthropic":
        kind = _ANTHROPIC_TYPES.get(status, "api_error")
        body = {"type": "error", "error": {"type": kind, "message": message}}
    elif shape == "gemini":
        kind = _GOOGLE_STATUSES.get(status, "UNAVAILABLE")
        body = {"error": {"code": status, "message": message, "status": kind}}
    else:
        kind = "invalid_request_error" if status < 500 else "server_error"
        body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    return msgspec.json.encode(body)
