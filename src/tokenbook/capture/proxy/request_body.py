"""Reads a caller's request into memory, within a limit."""

from aiohttp import HttpVersion11, web


class TooLarge(Exception):
    """The request is past the limit, and the rest of it has not been read."""


async def read_body(request: web.BaseRequest, max_bytes: int) -> bytes:
    if (request.content_length or 0) > max_bytes:
        raise TooLarge
    expects = request.headers.get("expect", "").lower() == "100-continue"
    if expects and request.version >= HttpVersion11 and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    content, chunks, size = request.content, [], 0
    while not content.at_eof():
        chunks.append(await content.readany())
        size += len(chunks[-1])
        if size > max_bytes:
            raise TooLarge
    if request.transport is None:
        raise ConnectionResetError
    return b"".join(chunks)
