"""Batch jobs and their results.

Each result is an ordinary reply in a wrapper, and becomes a call of its own at batch prices. A job
is `pending` until its results have been seen, so that spend which nobody downloads is not hidden.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.core.providers import GOOGLE_HOSTS
from tokenbook.core.usage import SETTLED
from tokenbook.wire.decoding import ABSENT, BAD_JSON, decode, present
from tokenbook.wire.format import Format, Scene
from tokenbook.wire.formats.anthropic_messages import Messages
from tokenbook.wire.formats.gemini_generate import GenerateContent
from tokenbook.wire.formats.gemini_other import GeminiEmbeddings
from tokenbook.wire.formats.openai_chat import Chat, Embeddings
from tokenbook.wire.formats.openai_media import Images
from tokenbook.wire.formats.openai_responses import Responses
from tokenbook.wire.framing import JsonLines
from tokenbook.wire.names import short_name
from tokenbook.wire.reading import Part, Reading, reading_of

AWAITING_RESULTS = "the batch's results have not been downloaded through tokenbook or imported"


class _Wrapper(msgspec.Struct, gc=False):
    """Any layer around a result. Each provider has a few of these fields."""

    id: Any = None
    custom_id: Any = None
    key: Any = None
    batch_request_id: Any = None
    status_code: Any = None
    response: msgspec.Raw = ABSENT
    body: msgspec.Raw = ABSENT
    message: msgspec.Raw = ABSENT
    chat_get_completion: msgspec.Raw = ABSENT
    result: "_Wrapper | None" = None
    batch_result: "_Wrapper | None" = None


class _Shape(msgspec.Struct, gc=False):
    """Enough of a reply to tell which API gave it."""

    object: Any = None
    type: Any = None
    choices: msgspec.Raw = ABSENT
    embedding: msgspec.Raw = ABSENT


class _Inlined(msgspec.Struct, rename="camel", gc=False):
    inlined_responses: "list[_Wrapper] | _Inlined | None" = None
    inlined_embed_content_responses: "_Inlined | None" = None
    responses_file: Any = None

    def results(self) -> list[_Wrapper]:
        inner = self.inlined_responses or self.inlined_embed_content_responses or []
        return inner.results() if isinstance(inner, _Inlined) else inner


class _Job(msgspec.Struct, gc=False):
    id: Any = None
    batch_id: Any = None
    name: Any = None
    model: Any = None
    status: Any = None
    state: Any = None
    output_file_id: Any = None
    output_file: Any = None
    output: _Inlined | None = None
    response: _Inlined | None = None
    metadata: Any = None
    outputs: list[_Wrapper] | None = None
    results: list[_Wrapper] | None = None
    pagination_token: Any = None
    create_time: Any = msgspec.field(default=None, name="createTime")


class _Operation(msgspec.Struct, gc=False):
    """Gemini's job is the metadata of an operation."""

    metadata: _Job | None = None
    response: _Inlined | None = None


_WRAPPER = msgspec.json.Decoder(_Wrapper)
_SHAPE = msgspec.json.Decoder(_Shape)
_JOB = msgspec.json.Decoder(_Job)
_OPERATION = msgspec.json.Decoder(_Operation)
_NO_JOB = _Job()
_ENDED_STATES = ("completed", "succeeded", "success", "failed", "expired", "cancelled")


def _last_name(path: object) -> str | None:
    """The id at the end of a path or a resource name, less the action on it."""
    if not isinstance(path, str):
        return None
    resource = path.removesuffix("/results").removesuffix("/content").removesuffix(":download")
    return short_name(resource.rpartition("/")[2])


class _Results(Format):
    streams = False

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.parts = []
        self._is_google = self.scene.provider in GOOGLE_HOSTS
        self._results_seen = 0
        self._has_billed_results = False

    def _add(self, api: str, reading: Reading) -> None:
        if self.parts is not None:
            self.parts.append(Part(api, reading))

    def _settle(self, job: object) -> None:
        self._add("batch", Reading(SETTLED, response_id=_last_name(job)))

    def _await(self, job: object) -> None:
        self._add("batch", Reading("pending", AWAITING_RESULTS, response_id=_last_name(job)))

    def _read_result(self, wrapper: _Wrapper, job: _Job = _NO_JOB) -> None:
        self._results_seen += 1
        if not (body := self._unwrap(wrapper)):
            return  # It failed, and is not billed.
        self._has_billed_results = True
        api, wire_format = self._format_of(decode(_SHAPE, body))
        reply, damage = wire_format(self.scene), None
        try:
            reply.read_whole(body)
        except BAD_JSON:
            damage = "the result is damaged"
        reading = reading_of(reply, damage)
        label = wrapper.custom_id or wrapper.key or wrapper.batch_request_id or self._results_seen
        own_id = short_name(wrapper.id) or short_name(f"{_last_name(self.scene.path)}/{label}")
        # The body can name the standard tier, though it is billed as a batch.
        known: dict[str, Any] = {
            "response_id": reading.response_id or own_id,
            "model": reading.model or short_name(job.model),
            "created": reading.created or job.create_time,
        }
        self._add(api, replace(reading, tier="batch", **known))

    def _unwrap(self, wrapper: _Wrapper) -> bytes | None:
        if wrapper.result:
            return present(wrapper.result.message)
        response = present((wrapper.batch_result or wrapper).response)
        if response is None or not response.startswith(b"{"):
            return None
        inner = decode(_WRAPPER, response)
        if inner.status_code is not None:
            return present(inner.body) if inner.status_code == 200 else None
        return present(inner.chat_get_completion) or (response if self._is_google else None)

    def _format_of(self, shape: _Shape) -> tuple[str, type[Format]]:
        if shape.type == "message":
            return "messages", Messages
        if shape.choices != ABSENT:
            return "chat", Chat
        if str(shape.object).startswith("response"):
            return "responses", Responses
        if shape.object == "list":
            return "embeddings", Embeddings
        if shape.embedding != ABSENT:
            return "embeddings", GeminiEmbeddings
        return ("generate_content", GenerateContent) if self._is_google else ("images", Images)


class ResultLines(_Results):
    """A download that may be a batch's results. Any other file gives nothing."""

    framing = JsonLines
    _lost_lines = False

    @property
    def _holds_results(self) -> bool:
        return self._has_billed_results or self.scene.path.endswith("/results")

    def matters(self, block: bytes) -> object:
        return self._holds_results or b'"response"' in block or b'"result"' in block

    def read_whole(self, body: bytes) -> None:
        try:
            self._read_result(decode(_WRAPPER, body))
        except BAD_JSON:
            self._lost_lines = True

    def read_end(self, cut: bool) -> None:
        if self._results_seen and not (cut or self._lost_lines):
            self._settle(self.scene.path)
        elif self._holds_results:
            self._await(self.scene.path)


class Submission(_Results):
    pending_note = AWAITING_RESULTS

    def read_whole(self, body: bytes) -> None:
        job = decode(_JOB, body)
        self.response_id = _last_name(job.id or job.batch_id or job.name)
        self.model, self.running = job.model, True


class JobStatus(_Results):
    """A poll of a job. Some providers give the results in it; others name their file."""

    def read_whole(self, body: bytes) -> None:
        operation = decode(_OPERATION, body) if self._is_google else _Operation()
        job = operation.metadata or decode(_JOB, body)
        # Gemini lists the same results in both places.
        inlined = job.output or operation.response or _Inlined()
        results = job.outputs or job.results or inlined.results()
        for wrapper in results:
            self._read_result(wrapper, job)
        file = _last_name(job.output_file_id or job.output_file or inlined.responses_file)
        if file and not results:
            self._await(file)
        elif file:
            self._settle(file)
        has_ended = str(job.status or job.state).lower().endswith(_ENDED_STATES)
        if has_ended or (results and not job.pagination_token):
            self._settle(self.scene.path)
