"""A chat request that goes no further."""

from tokenbook.wire.error_shapes import error_body


class Refused(Exception):
    """The request is answered here, in OpenAI's shape, and never sent."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = error_body("openai", status, code, message, param)
