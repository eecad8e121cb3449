"""A reply with an error status, in any provider's shape. It has a kind and no usage."""

from typing import Any

import msgspec

from tokenbook.wire.decoding import decode
from tokenbook.wire.format import Format
from tokenbook.wire.names import error_name


class _Reply(msgspec.Struct, gc=False):
    error: Any = None


_REPLY = msgspec.json.Decoder(_Reply)


class Failure(Format):
    streams = False

    def read_whole(self, body: bytes) -> None:
        self.error = error_name(decode(_REPLY, body).error)
