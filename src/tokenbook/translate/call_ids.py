"""Stores a model's thinking state in tool-call ids, the one field that every client sends back.

The format is `<plain id>__tb<kind><CRC-32, 8 hex digits><state>`, using only letters, digits, `_`
and `-`.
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
# The kinds of state: a Gemini signature in base64, any other signature, and Anthropic's blocks.
_SIGNATURE, _ODD_SIGNATURE, _BLOCKS = "g", "s", "a"

# The blocks between a tool call and the previous one. A text block is stored as its length.
PrecedingBlocks = list[dict[str, Any] | int]

_PRECEDING_BLOCKS = msgspec.json.Decoder(PrecedingBlocks)
# Fits both OpenAI's length limit and Anthropic's alphabet.
_is_portable = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
# Also matches state that was truncated inside its checksum.
_is_state = re.compile(r"[gsa](?:[0-9a-f]{8}|[0-9a-f]{0,7}\Z)").match
_TO_ID, _FROM_ID = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_", b"+/")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"


class DamagedState(Exception):
    """The state in an id has been altered, for example truncated by a database column."""


def portable_id(call_id: str) -> str:
    """Return an id that every provider accepts. The same input always gives the same id."""
    if _is_portable(call_id) and STATE_SEPARATOR not in call_id:
        return call_id
    return "call_" + hashlib.sha256(call_id.encode()).hexdigest()[:24]


def split_state(call_id: str) -> tuple[str, str]:
    """Return the plain id and the state attached to it, which is "" if there is none."""
    plain, _, state = call_id.partition(STATE_SEPARATOR)
    return (plain, state) if state and _is_state(state) else (call_id, "")


def with_signature(call_id: str, signature: str) -> str:
    text = signature.encode()
    bare = text.rstrip(b"=")
    if _padded(bare) == text and not bare.translate(None, _BASE64):
        return _append_state(call_id, _SIGNATURE, text)
    return _append_state(call_id, _ODD_SIGNATURE, base64.b64encode(text))


def with_blocks(call_id: str, blocks: PrecedingBlocks) -> str:
    return _append_state(call_id, _BLOCKS, base64.b64encode(msgspec.json.encode(blocks)))


def decode_signature(state: str) -> str | None:
    """Return Gemini's signature, or None if the state belongs to another provider."""
    try:
        if state.startswith(_SIGNATURE):
            return _checked_payload(state).decode()
        if state.startswith(_ODD_SIGNATURE):
            return base64.b64decode(_checked_payload(state)).decode()
    except ValueError:
        raise DamagedState from None
    return None


def decode_blocks(state: str) -> PrecedingBlocks:
    """Return Anthropic's blocks, or none if the state belongs to another provider."""
    if not state.startswith(_BLOCKS):
        return []
    try:
        return _PRECEDING_BLOCKS.decode(base64.b64decode(_checked_payload(state)))
    except (ValueError, *BAD_JSON):
        raise DamagedState from None


def _padded(bare: bytes) -> bytes:
    return bare + b"=" * (-len(bare) % 4)


def _append_state(call_id: str, kind: str, encoded: bytes) -> str:
    if len(encoded) > MAX_STATE_BYTES:
        message = "tokenbook: the response's thinking exceeds the 4 MiB that a tool call can carry."
        raise FailedReply(message, 502, "state_too_large")
    state = encoded.translate(_TO_ID, b"=")
    return f"{call_id}{STATE_SEPARATOR}{kind}{zlib.crc32(state):08x}{state.decode()}"


def _checked_payload(state: str) -> bytes:
    payload = state[9:].encode()
    if not 0 < len(payload) <= MAX_STATE_BYTES or zlib.crc32(payload) != int(state[1:9], 16):
        raise DamagedState
    return _padded(payload.translate(_FROM_ID))
