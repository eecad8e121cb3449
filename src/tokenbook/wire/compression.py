"""Decodes a copy of a compressed body, piece by piece and within a limit."""

import sys
import zlib
from collections.abc import Callable

Inflate = Callable[[bytes, int], bytes]

_GZIP_OR_ZLIB_HEADER = zlib.MAX_WBITS | 32


class Undecodable(Exception):
    """The body cannot be read. The message is fit for a row's note."""


def _zlib() -> Inflate:
    return zlib.decompressobj(_GZIP_OR_ZLIB_HEADER).decompress


def _brotli() -> Inflate:
    import brotli

    decompressor = brotli.Decompressor()
    return lambda data, limit: decompressor.process(data, output_buffer_limit=limit)


def _zstd() -> Inflate:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    return zstd.ZstdDecompressor().decompress


CODECS = {"gzip": _zlib, "x-gzip": _zlib, "deflate": _zlib, "br": _brotli, "zstd": _zstd}


class Decompressor:
    def __init__(self, encoding: str, limit: int) -> None:
        if encoding not in CODECS:
            raise Undecodable("the body's compression is not one that tokenbook reads")
        self._inflate = CODECS[encoding]()
        self._limit = limit

    def feed(self, chunk: bytes) -> bytes:
        try:
            data = self._inflate(chunk, self._limit + 1)
        except Exception as error:  # The three libraries share no narrower base.
            raise Undecodable("the compressed body is damaged") from error
        if len(data) > self._limit:
            raise Undecodable("the compressed body is too large to read")
        return data


def decompressor_for(content_encoding: str | None, limit: int) -> Decompressor | None:
    encoding = (content_encoding or "").strip().lower()
    return None if encoding in ("", "identity") else Decompressor(encoding, limit)
