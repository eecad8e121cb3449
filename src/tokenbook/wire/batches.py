"""The batch APIs of every provider, whose results hold responses in the other formats.

Each result becomes a call of its own at batch prices. A job is `pending` until its results have
been seen, so that spend is not hidden just because nobody downloads them.
"""

import re
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tokenbook.model.usage import SETTLED, UsageBound
from tokenbook.wire.bounds import UnsentRequest
from tokenbook.wire.decoding import ABSENT, BAD_JSON, LazyObject, decode, raw_or_none, short_name
from tokenbook.wire.formats.anthropic_messages import MESSAGES
from tokenbook.wire.formats.gemini_generate import GENERATE_CONTENT, GOOGLE_HOSTS
from tokenbook.wire.formats.openai_media import IMAGES
from tokenbook.wire.framing import JsonLines
from tokenbook.wire.recognition import recognize_response
from tokenbook.wire.spec import ANY_METHOD, ID, MODEL_PATH, ApiSpec, KeyRoute, MeteredRoute
from tokenbook.wire.usage_reader import NestedResult, ResponseContext, UsageReader, UsageResult

AWAITING_RESULTS = "the batch's results have not been downloaded through tokenbook or imported"


class _Wrapper(msgspec.Struct, gc=False):
    """Any of the objects that a result is nested in. Each provider has a few of these fields."""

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


class _Inlined(msgspec.Struct, rename="camel", gc=False):
    inlined_responses: "list[_Wrapper] | _Inlined | None" = None
    inlined_embed_content_responses: "list[_Wrapper] | _Inlined | None" = None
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
    dest: _Inlined | None = None  # google-genai's name for the output.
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
_JOB = msgspec.json.Decoder(_Job)
_OPERATION = msgspec.json.Decoder(_Operation)
_NO_JOB = _Job()
_SETTLED_JOB, _PENDING_JOB = UsageResult(SETTLED), UsageResult("pending", AWAITING_RESULTS)
_OUTCOMES = ("succeeded", "errored", "canceled", "expired")
_ENDED_STATES = ("completed", "succeeded", "success", "failed", "expired", "cancelled")


def _resource_id(path: object) -> str | None:
    """Return the id at the end of a path or a resource name, without any action after it."""
    if not isinstance(path, str):
        return None
    resource = path.removesuffix("/results").removesuffix("/content").removesuffix(":download")
    return short_name(resource.rpartition("/")[2])


def _unwrap(wrapper: _Wrapper, is_google: bool) -> bytes | None:
    if wrapper.result:
        return raw_or_none(wrapper.result.message)
    response = raw_or_none((wrapper.batch_result or wrapper).response)
    if response is None or not response.startswith(b"{"):
        return None
    inner = decode(_WRAPPER, response)
    if inner.status_code is not None:
        return raw_or_none(inner.body) if inner.status_code in (200, "200") else None
    if (body := raw_or_none(inner.body)) and b'"usage"' in body:
        return body
    return raw_or_none(inner.chat_get_completion) or (response if is_google else None)


def _read_job(body: bytes, is_google: bool) -> tuple[_Job, list[_Wrapper], str | None]:
    """Return a job, the results inside it, and the id of its results file."""
    operation = decode(_OPERATION, body) if is_google else _Operation()
    job = operation.metadata or decode(_JOB, body)
    # Gemini lists the same results in both places.
    inlined = job.output or operation.response or job.dest or _Inlined()
    file = _resource_id(job.output_file_id or job.output_file or inlined.responses_file)
    return job, job.outputs or job.results or inlined.results(), file


class _BatchReader(UsageReader):
    """Collects a nested result for each billed response, and for each job that changes state."""

    streams = False
    nested: list[NestedResult]

    def __init__(self, context: ResponseContext) -> None:
        super().__init__(context)
        self.nested = []
        self._is_google = self.context.provider.name in GOOGLE_HOSTS
        self._results_seen = 0
        self._has_billed_results = False

    def _note_job(self, job: object, is_settled: bool) -> None:
        result = _SETTLED_JOB if is_settled else _PENDING_JOB
        self.nested.append(NestedResult("batch", replace(result, response_id=_resource_id(job))))

    def _read_result(self, wrapper: _Wrapper, job: _Job = _NO_JOB) -> None:
        self._results_seen += 1
        if not (body := _unwrap(wrapper, self._is_google)):
            return  # It failed, and is not billed.
        self._has_billed_results = True
        assumed_spec = GENERATE_CONTENT if self._is_google else IMAGES
        spec = recognize_response(LazyObject(body)) or assumed_spec
        assert spec.reader is not None
        reader, damage = spec.reader(self.context), None
        try:
            reader.read_whole(body)
        except BAD_JSON:
            damage = "the result is damaged"
        result = reader.result(damage)
        label = wrapper.custom_id or wrapper.key or wrapper.batch_request_id or self._results_seen
        source = _resource_id(self.context.path)
        own_id = short_name(wrapper.id) or short_name(source and f"{source}/{label}")
        result = replace(
            result,
            tier="batch",  # The body can name the standard tier, though it is billed as a batch.
            response_id=result.response_id or own_id,
            model=result.model or short_name(job.model),
            created=result.created or job.create_time,
        )
        self.nested.append(NestedResult(spec.name, result))


class ResultLinesReader(_BatchReader):
    """Reads a download that may be a batch's results. Any other file produces nothing."""

    framing = JsonLines
    _lost_lines = False

    @property
    def _holds_results(self) -> bool:
        return self._has_billed_results or self.context.path.endswith("/results")

    def is_relevant(self, events: bytes) -> object:
        return self._holds_results or b'"response"' in events or b'"result"' in events

    def read_whole(self, body: bytes) -> None:
        try:
            self._read_result(decode(_WRAPPER, body))
        except BAD_JSON:
            self._lost_lines = True

    def read_end(self, cut: bool) -> None:
        if self._results_seen and not (cut or self._lost_lines):
            self._note_job(self.context.path, is_settled=True)
        elif self._holds_results:
            self._note_job(self.context.path, is_settled=False)


class SubmissionReader(_BatchReader):
    """Reads the response that creates a job."""

    pending_note = AWAITING_RESULTS

    def read_whole(self, body: bytes) -> None:
        job = decode(_JOB, body)
        self.response_id = _resource_id(job.id or job.batch_id or job.name)
        self.model, self.running = job.model, True


class JobStatusReader(_BatchReader):
    """Reads a poll of a job. Some providers include the results, and others name their file."""

    def read_whole(self, body: bytes) -> None:
        job, results, file = _read_job(body, self._is_google)
        for wrapper in results:
            self._read_result(wrapper, job)
        if file:
            self._note_job(file, is_settled=bool(results))
        has_ended = str(job.status or job.state).lower().endswith(_ENDED_STATES)
        if has_ended or (results and not job.pagination_token):
            self._note_job(self.context.path, is_settled=True)


class ResultLineReader(_BatchReader):
    """Reads one line of a results file, which was imported on its own."""

    def read_whole(self, body: bytes) -> None:
        self._read_result(decode(_WRAPPER, body))


class BatchContents(msgspec.Struct, frozen=True, gc=False):
    """Describes a batch job or a batch result that came without a URL."""

    reader: type[UsageReader]
    # The first billed response, if any, which shows whose batch it is.
    response: bytes | None
    path: str = ""


def is_batch_result(line: LazyObject) -> bool:
    """Users wrap responses in their own logs too, so only a batch's own labels count."""
    if line.has("batch_result") or line.inner("result").text("type") in _OUTCOMES:
        return True
    is_labelled = line.has("custom_id", "key", "processed_time", "processedTime")
    is_labelled = is_labelled or line.text("id").startswith("batch_req_")
    if line.has("response"):
        return is_labelled and line.raw("response").startswith(b"{")
    # A call that tokenbook exported has a `key` and an `error` too.
    has_failed = line.has("error") or line.raw("status").startswith(b"{")
    has_failed = has_failed or (line.has("status") and line.has("processed_time", "processedTime"))
    return is_labelled and has_failed and not line.has("time")


def _google_name(job: LazyObject) -> str:
    return job.text("name") or job.inner("metadata").text("name")


def is_batch_job(line: LazyObject) -> bool:
    return (
        line.text("object") == "batch"
        or line.text("type") == "message_batch"
        or _google_name(line).startswith("batches/")
        or b'"batch_result"' in line.raw("results")
    )


def _has_succeeded(result: LazyObject) -> bool:
    status = result.inner("response").raw("status_code")
    return status == b"200" or result.inner("result").text("type") == "succeeded"


def batch_contents(line: LazyObject) -> BatchContents | None:
    """Return None for anything but a batch's result or job. May raise one of BAD_JSON."""
    if is_batch_job(line):
        is_google = _google_name(line).startswith("batches/")
        job, results, _ = _read_job(line.json, is_google)
        first = next(filter(None, (_unwrap(each, is_google) for each in results)), None)
        path = f"/batches/{_resource_id(job.id or job.name) or ''}"
        return BatchContents(JobStatusReader, first, path)
    if is_batch_result(line):
        response = _unwrap(decode(_WRAPPER, line.json), is_google=True)
        if response is None and _has_succeeded(line):
            return BatchContents(ResultLineReader, b"{}")  # It was billed, but has been emptied.
        # Vertex gives an empty response for a request that failed.
        return BatchContents(ResultLineReader, None if response == b"{}" else response)
    return None


class StoredResult(NamedTuple):
    """A line of the results that a provider writes to the user's storage, and never serves."""

    provider: str
    # The response as the provider's ordinary API gives it. None if nothing was billed.
    response: LazyObject | None


def stored_result(line: LazyObject) -> StoredResult | None:
    """Read a line of Bedrock's batch output, or of the manifest beside it."""
    if line.has("modelOutput"):
        return StoredResult("bedrock", line.inner("modelOutput"))
    has_no_call = line.has_all("modelInput", "error") or line.has("totalRecordCount")
    return StoredResult("bedrock", None) if has_no_call else None


def is_file_named_after(file_name: str, path_or_id: str | None) -> bool:
    """Return whether a file is named after a job or its output, as providers' consoles name it."""
    name = _resource_id(path_or_id)
    if not name or name.isalpha():  # The end of a path such as /v1/batches is not an id.
        return False
    return bool(re.search(rf"(?<![a-zA-Z0-9]){re.escape(name)}(?![a-zA-Z0-9])", file_name))


class _Entry(msgspec.Struct, gc=False):
    params: msgspec.Raw


class _InlineRequests(msgspec.Struct, gc=False):
    requests: list[_Entry]


_INLINE_REQUESTS = msgspec.json.Decoder(_InlineRequests)
_JOBS = r"/((messages/)?batches|batch/jobs)"
_GEMINI_ACTIONS = r":(batchGenerateContent|asyncBatchEmbedContent)"


def _bounds(batch: UnsentRequest) -> list[UsageBound]:
    """Only Anthropic's batches always carry their requests. Any other batch has no bounds."""
    try:
        entries = decode(_INLINE_REQUESTS, batch.body).requests
    except BAD_JSON:
        return []
    bounds = []
    for entry in entries:
        request = replace(batch, body=bytes(entry.params), settings=MESSAGES.output)
        model = short_name(request.field("model"))
        request = replace(request, model_name=model)
        bounds += [replace(bound, model=model) for bound in MESSAGES.bounds(request)]
    return bounds


BATCH = ApiSpec(
    name="batch",
    reader=SubmissionReader,
    routes=(
        MeteredRoute("POST", _JOBS, grant="batches"),
        MeteredRoute("POST", MODEL_PATH + _GEMINI_ACTIONS, grant="batches"),
        MeteredRoute("GET", rf"/messages/batches/{ID}/results", False, ResultLinesReader),
        MeteredRoute("GET", rf"/files/{ID}(/content|:download)", False, ResultLinesReader),
        MeteredRoute("GET", rf"/(batches|batch/jobs)/{ID}(/results)?", False, JobStatusReader),
    ),
    free_paths=r"/batches/[^/]+/requests$",
    key_routes=(KeyRoute(ANY_METHOD, rf"{_JOBS}(/.+)?", "batches"),),
    references=dict.fromkeys(("inputfileid", "inputfiles"), "files"),
    bounds=_bounds,
    output=None,
    tier="batch",
)
