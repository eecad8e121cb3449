"""The table from a provider and a path to the reader of its replies."""
# ruff: noqa: E501

import posixpath
import re
from functools import lru_cache
from urllib.parse import unquote

import msgspec

from tokenbook.providers.registry import GOOGLE_HOSTS, OPENAI_HOSTS
from tokenbook.wire.batches import JobStatus, ResultLines, Submission
from tokenbook.wire.decoding import short_name
from tokenbook.wire.formats.anthropic_messages import MessagesReader
from tokenbook.wire.formats.bedrock import ConverseReader, InvokeModelReader
from tokenbook.wire.formats.documents import DocumentJobReader, DocumentsReader, ExtractionReader
from tokenbook.wire.formats.gemini_generate import GenerateContentReader
from tokenbook.wire.formats.gemini_interactions import InteractionsReader
from tokenbook.wire.formats.gemini_other import (
    CacheChangeReader,
    CacheCreationReader,
    GeminiEmbeddingsReader,
)
from tokenbook.wire.formats.ollama import OllamaReader
from tokenbook.wire.formats.openai_chat import ChatReader, EmbeddingsReader
from tokenbook.wire.formats.openai_media import (
    ImagesReader,
    SpeechReader,
    TranscriptionReader,
    VideoReader,
)
from tokenbook.wire.formats.openai_responses import ResponsesReader
from tokenbook.wire.usage_reader import UsageReader


class Endpoint(msgspec.Struct, frozen=True, gc=False):
    api: str
    path: str
    # None where calls may be billed but their replies cannot be read.
    format: type[UsageReader] | None
    # False for a request that only fetches the reply to an earlier one.
    creates: bool = True
    model: str | None = None
    region: str | None = None
    streams: bool = False

    @property
    def needs_usage_requested(self) -> bool:
        return self.api in ("chat", "completions")


_MODEL = r"/(?:models|tunedModels|endpoints)/(?P<model>[^/]+)"
_BEDROCK_MODEL = r"/model/(?P<model>.+)"
_BY_THE_PAGE = "(information-extraction|document-classification)"
_ID = r"[^/:]+"

# The methods, the end of the path, the API and its format. The first match wins, and a group named
# `model` captures the model.
_Routes = tuple[tuple[str, str, str, type[UsageReader]], ...]

# Requests that cause a reply, and so a cost.
_CREATING: _Routes = (
    ("POST", rf"/{_BY_THE_PAGE}(/chat/completions)?", "extraction", ExtractionReader),
    ("POST", r"/chat/completions", "chat", ChatReader),
    ("POST", r"(?<!/chat)/completions", "completions", ChatReader),
    ("POST", r"/embeddings", "embeddings", EmbeddingsReader),
    ("POST", r"/responses(/compact)?", "responses", ResponsesReader),
    ("POST", r"/(decisions|systemone)", "decisions", ResponsesReader),
    ("POST", r"/images(/(generations|edits|variations))?", "images", ImagesReader),
    ("POST", r"/audio/(transcriptions|translations)", "transcription", TranscriptionReader),
    ("POST", r"/audio/speech", "speech", SpeechReader),
    ("POST", rf"/videos(/edits|/extensions|/{_ID}/remix)?", "videos", VideoReader),
    ("POST", r"/v1/messages", "messages", MessagesReader),
    ("POST", rf"/anthropic{_MODEL}(?<!count-tokens):(streamR|r)awPredict", "messages", MessagesReader),
    ("POST", rf"{_MODEL}:(streamG|g)enerateContent", "generate_content", GenerateContentReader),
    ("POST", rf"{_MODEL}:(embedContent|batchEmbedContents)", "embeddings", GeminiEmbeddingsReader),
    ("POST", r"/models/(?P<model>[^/]*embedding[^/]*):predict", "embeddings", GeminiEmbeddingsReader),
    ("POST", r"/interactions", "interactions", InteractionsReader),
    ("POST", r"/cachedContents", "cache", CacheCreationReader),
    ("POST", r"/(document-digitization|document-ai/[\w-]+|ocr)", "documents", DocumentsReader),
    ("POST", r"/(document-digitization/async|document-ai/async/[\w-]+)", "documents", DocumentJobReader),
    ("POST", rf"{_BEDROCK_MODEL}/converse(-stream)?", "converse", ConverseReader),
    ("POST", rf"{_BEDROCK_MODEL}/invoke(-with-response-stream)?", "invoke_model", InvokeModelReader),
    ("POST", r"^/api/(chat|generate|embed)", "ollama", OllamaReader),
    ("POST", r"/(batches|batch/jobs)", "batch", Submission),
    ("POST", rf"{_MODEL}:(batchGenerateContent|asyncBatchEmbedContent)", "batch", Submission),
)  # fmt: skip

# Requests that are free themselves, but tell what an earlier one cost.
_FETCHING: _Routes = (
    ("GET", rf"/responses/{_ID}", "responses", ResponsesReader),
    ("POST", rf"/responses/{_ID}/cancel", "responses", ResponsesReader),
    ("GET", rf"/interactions/{_ID}", "interactions", InteractionsReader),
    ("POST", rf"/interactions/{_ID}[/:]cancel", "interactions", InteractionsReader),
    ("GET", rf"/videos/{_ID}", "videos", VideoReader),
    ("GET", rf"/document-(digitization|ai)/requests/{_ID}", "documents", DocumentJobReader),
    ("PATCH DELETE", rf"/cachedContents/{_ID}", "cache", CacheChangeReader),
    ("GET", rf"/messages/batches/{_ID}/results", "batch", ResultLines),
    ("GET", rf"/files/{_ID}(/content|:download)", "batch", ResultLines),
    ("GET", rf"/(batches|batch/jobs)/{_ID}(/results)?", "batch", JobStatus),
)

# Other requests that the providers do not bill for, besides those that only read or delete.
_FREE = re.compile(
    r"""
    [:/](count_?-?[tT]okens|computeTokens|input_tokens|tokenize(-text)?)(:rawPredict)?$
    | [:/]cancel$ | /files$ | /batches/[^/]+/requests$
    | ^/api/(show|pull|push|copy|create)$
    """,
    re.VERBOSE,
)
# At other hosts the same words can name what is billed, as Mistral's conversations are.
_MAKERS = (*OPENAI_HOSTS, *GOOGLE_HOSTS, "anthropic")
_FREE_AT_MAKERS = re.compile(
    r"""
    /(moderations|client_secrets|chat/completions/[^/]+)$
    | /(files|uploads|vector_stores|conversations|assistants|skills|organizations?)(/|:|$)
    | /threads(/[^/]+(?<!/runs)(/messages)?)?$
    """,
    re.VERBOSE,
)
_LOCATION = re.compile(r"/locations/([\w-]+)/")
_DEPLOYMENT = re.compile(r"/deployments/(?P<model>[^/]+)/")
_STREAMS = re.compile(r":stream|-stream$")


def clean_path(raw_path: str) -> str:
    """A path as the provider will understand it, however it is spelled."""
    path = posixpath.normpath("/" + unquote(raw_path, errors="replace").lstrip("/"))
    return path.encode(errors="replace").decode()


@lru_cache(maxsize=4096)
def endpoint_for(provider: str, method: str, raw_path: str) -> Endpoint | None:
    """What a request is for; None if it is never billed."""
    path = clean_path(raw_path)
    for routes in (_CREATING, _FETCHING):
        for methods, ending, api, wire_format in routes:
            if method in methods.split() and (found := re.search(f"{ending}$", path)):
                named = found if "model" in found.groupdict() else _DEPLOYMENT.search(path)
                location = _LOCATION.search(path)
                return Endpoint(
                    api,
                    path,
                    wire_format,
                    creates=routes is _CREATING,
                    model=short_name(named and named["model"]),
                    region=location[1] if location else None,
                    streams=bool(_STREAMS.search(path)),
                )
    if method not in ("POST", "PUT", "PATCH") or _FREE.search(path):
        return None
    if provider in _MAKERS and _FREE_AT_MAKERS.search(path):
        return None
    named = re.search(rf"{_MODEL}:\w+$", path)
    return Endpoint("unknown", path, None, model=short_name(named and named["model"]))
