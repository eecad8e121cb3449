"""Errors of our own, in the shape that each provider's SDKs can read."""

import msgspec

# Each status as Anthropic, Google and OpenAI name it.
_KINDS = {
    400: ("invalid_request_error", "INVALID_ARGUMENT", "invalid_request_error"),
    401: ("authentication_error", "UNAUTHENTICATED", "invalid_request_error"),
    402: ("billing_error", "FAILED_PRECONDITION", "insufficient_quota"),
    403: ("permission_error", "PERMISSION_DENIED", "invalid_request_error"),
    404: ("not_found_error", "NOT_FOUND", "invalid_request_error"),
    413: ("request_too_large", "INVALID_ARGUMENT", "invalid_request_error"),
    429: ("rate_limit_error", "RESOURCE_EXHAUSTED", "rate_limit_error"),
}
_OUR_FAULT = ("api_error", "UNAVAILABLE", "server_error")


def error_body(shape: str, status: int, code: str, message: str, param: str | None = None) -> bytes:
    message = f"tokenbook: {message}"
    anthropic, google, openai = _KINDS.get(status, _KINDS[400] if status < 500 else _OUR_FAULT)
    body: dict[str, object]
    if shape == "anthropic":
        body = {"type": "error", "error": {"type": anthropic, "message": message}}
    elif shape == "google":
        body = {"error": {"code": status, "message": message, "status": google}}
    else:
        body = {"error": {"message": message, "type": openai, "param": param, "code": code}}
        if shape == "bedrock":  # It serves OpenAI's SDK, and boto3, which looks only here.
            body |= {"code": code, "message": message}
    return msgspec.json.encode(body)
