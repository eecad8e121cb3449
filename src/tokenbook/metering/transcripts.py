"""Keeps what one call sent and received, and makes its transcript once it has ended."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import msgspec
from msgspec.structs import replace

from tokenbook.config.sections import BodySettings
from tokenbook.ledger.bodies import BodyStore
from tokenbook.metering.background import background_queue
from tokenbook.metering.live import LiveCall
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.model.call import Call
from tokenbook.model.transcript import Transcript, Turn
from tokenbook.providers.registry import SECRET_HEADERS
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.redaction import Redactor, find_secrets
from tokenbook.wire.request import decompressed
from tokenbook.wire.routes import Endpoint
from tokenbook.wire.transcripts import answer_turns, prompt_turns

# A stream is some fifty times as long as its text.
MAX_RESPONSE_BYTES = 32 * 2**20
_REQUEST = msgspec.json.Decoder(dict[str, Any])


class BodyRecording:
    def __init__(
        self,
        home: Path,
        settings: BodySettings,
        endpoint: Endpoint,
        body: bytes,
        headers: Mapping[str, str],
        query: str,
    ) -> None:
        """`headers` are the request's, and must answer to lower-case names."""
        self._bodies, self._max_bytes = BodyStore(home, settings), settings.max_kb * 1024
        self._spec = endpoint.spec
        self._framing = endpoint.reader.framing if endpoint.reader else None
        self._body, self._encoding, self._query = body, headers.get("content-encoding"), query
        self._keys = [headers.get(name, "") for name in SECRET_HEADERS]
        self._chunks: list[bytes] = []
        self._reply_bytes = 0

    @property
    def size(self) -> int:
        return len(self._body) + min(self._reply_bytes, MAX_RESPONSE_BYTES)

    def add(self, chunk: bytes) -> None:
        self._reply_bytes += len(chunk)
        if self._reply_bytes <= MAX_RESPONSE_BYTES:
            self._chunks.append(bytes(chunk))

    def store(self, call: Call, capture: ResponseMeter) -> None:
        """Raises LedgerError."""
        self._bodies.write(call, self._transcript(capture))

    def _transcript(self, capture: ResponseMeter) -> Transcript:
        secrets = [*self._keys, *parse_qs(self._query).get("key", ())]
        try:
            request = decode(_REQUEST, decompressed(self._body, self._encoding))
            prompt = prompt_turns(request, self._spec.prompt) if self._spec.prompt else []
            secrets += find_secrets(request)
        except BAD_JSON:
            prompt = [Turn("user", "error", "The request could not be read.")] if self._body else []
        answer, is_read = answer_turns(
            self._chunks, capture.reply_encoding, self._framing, self._spec.answer_text
        )
        is_cut = not is_read or self._reply_bytes > MAX_RESPONSE_BYTES or _ended_early(capture)
        # First cut loosely, so that little is searched and the true cut splits no credential.
        draft = Transcript(prompt, answer, is_cut=is_cut).shortened_to(4 * self._max_bytes)
        cleared = Redactor(secrets).redact
        prompt, answer = (
            [replace(t, text=cleared(t.text), name=t.name and cleared(t.name)) for t in side]
            for side in (draft.prompt, draft.answer)
        )
        return replace(draft, prompt=prompt, answer=answer)


class TranscribedCall(LiveCall):
    """A call whose bodies are stored. Any other pays nothing for that."""

    def __init__(self, recording: BodyRecording, *more: Any) -> None:
        super().__init__(*more)
        self._recording: BodyRecording | None = recording
        self._process = os.getpid()

    def feed(self, chunk: bytes) -> bytes:
        if self._recording:
            self._recording.add(chunk)
        return super().feed(chunk)

    def finish(self, failure: str | None = None, was_sent: bool = True) -> bytes:
        rest = super().finish(failure, was_sent)
        recording, self._recording = self._recording, None
        if recording and self._process == os.getpid():  # A forked child has only a part of it.
            background_queue.add(
                partial(recording.store, self._start, self.capture), recording.size
            )
        return rest


def _ended_early(capture: ResponseMeter) -> bool:
    reader = capture.reader
    if reader and reader.is_stream:
        return not (
            reader.usage_reader.ended
            or reader.usage_reader.complete
            or reader.usage_reader.finish_reason
        )
    return capture.failure is not None
