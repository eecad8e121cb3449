"""A reply with an error status, in any provider's shape. It has a kind and no usage."""

from typing import Any

import msgspec

from tokenbook.wire.decoding import decode, error_name
from tokenbook.wire.usage_reader import UsageReader


class _Reply(msgspec.Struct, gc=False):
    error: Any = None


_REPLY = msgspec.json.Decoder(_Reply)


class ErrorReader(UsageReader):
    streams = False

    def read_whole(self, body: bytes) -> None:
        self.error = error_name(decode(_REPLY, body).error)
