"""State that rides in a tool call's id, the one field that every client sends back.

An id is `<plain id>__tb<kind><CRC-32, 8 hex digits><state>`, all in letters, digits, `_` and `-`.
"""

import base64
import hashlib
import re
import zlib
from typing import Any

import msgspec

from tokenbook.translate.errors import FailedReply
from tokenbook.wire.decoding import BAD_JSON

STATE_SEPARATOR = "__tb"
MAX_STATE_BYTES = 4 * 2**20
# A signature that is base64 already, any other signature, and Anthropic's blocks.
_SIGNATURE, _ODD_SIGNATURE, _BLOCKS = "g", "s", "a"

# What came between a call and the one before: thinking blocks, and the lengths of text blocks.
PrecedingBlocks = list[dict[str, Any] | int]

_PRECEDING_BLOCKS = msgspec.json.Decoder(PrecedingBlocks)
# OpenAI's length and Anthropic's alphabet.
_is_portable = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
# One that was cut short inside its checksum counts too.
_is_state = re.compile(r"[gsa](?:[0-9a-f]{8}|[0-9a-f]{0,7}\Z)").match
_TO_ID, _FROM_ID = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_", b"+/")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"


class DamagedState(Exception):
    """The state in an id is not what was put there, as when a database has cut it short."""


def portable_id(call_id: str) -> str:
    """An id that every provider takes, and always the same one."""
    if _is_portable(call_id) and STATE_SEPARATOR not in call_id:
        return call_id
    return "call_" + hashlib.sha256(call_id.encode()).hexdigest()[:24]


def split_state(call_id: str) -> tuple[str, str]:
    """The plain id, and what rides on it."""
    plain, _, rider = call_id.partition(STATE_SEPARATOR)
    return (plain, rider) if rider and _is_state(rider) else (call_id, "")


def with_signature(call_id: str, signature: str) -> str:
    text = signature.encode()
    bare = text.rstrip(b"=")
    if _padded(bare) == text and not bare.translate(None, _BASE64):
        return _append_state(call_id, _SIGNATURE, text)
    return _append_state(call_id, _ODD_SIGNATURE, base64.b64encode(text))


def with_blocks(call_id: str, lead: PrecedingBlocks) -> str:
    return _append_state(call_id, _BLOCKS, base64.b64encode(msgspec.json.encode(lead)))


def decode_signature(rider: str) -> str | None:
    """None if the state is another provider's."""
    try:
        if rider.startswith(_SIGNATURE):
            return _checked_payload(rider).decode()
        if rider.startswith(_ODD_SIGNATURE):
            return base64.b64decode(_checked_payload(rider)).decode()
    except ValueError:
        raise DamagedState from None
    return None


def decode_blocks(rider: str) -> PrecedingBlocks:
    """Empty if the state is another provider's."""
    if not rider.startswith(_BLOCKS):
        return []
    try:
        return _PRECEDING_BLOCKS.decode(base64.b64decode(_checked_payload(rider)))
    except (ValueError, *BAD_JSON):
        raise DamagedState from None


def _padded(bare: bytes) -> bytes:
    return bare + b"=" * (-len(bare) % 4)


def _append_state(call_id: str, kind: str, encoded: bytes) -> str:
    if len(encoded) > MAX_STATE_BYTES:
        message = "tokenbook: the reply's thinking is over the 4 MiB that a tool call can carry."
        raise FailedReply(message, 502, "state_too_large")
    state = encoded.translate(_TO_ID, b"=")
    return f"{call_id}{STATE_SEPARATOR}{kind}{zlib.crc32(state):08x}{state.decode()}"


def _checked_payload(rider: str) -> bytes:
    state = rider[9:].encode()
    if not 0 < len(state) <= MAX_STATE_BYTES or zlib.crc32(state) != int(rider[1:9], 16):
        raise DamagedState
    return _padded(state.translate(_FROM_ID))
