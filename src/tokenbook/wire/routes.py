"""The table from a provider and a path to the reader of its replies."""

import posixpath
import re
from functools import lru_cache
from urllib.parse import unquote

import msgspec

from tokenbook.providers.registry import GOOGLE_HOSTS, OPENAI_HOSTS
from tokenbook.wire.format import Format
from tokenbook.wire.formats.anthropic_messages import Messages
from tokenbook.wire.formats.batches import JobStatus, ResultLines, Submission
from tokenbook.wire.formats.bedrock import Converse, InvokeModel
from tokenbook.wire.formats.documents import DocumentJob, Documents, Extraction
from tokenbook.wire.formats.gemini_generate import GenerateContent
from tokenbook.wire.formats.gemini_interactions import Interactions
from tokenbook.wire.formats.gemini_other import CacheChange, CacheCreation, GeminiEmbeddings
from tokenbook.wire.formats.ollama import Ollama
from tokenbook.wire.formats.openai_chat import Chat, Embeddings
from tokenbook.wire.formats.openai_media import Images, Speech, Transcription, Video
from tokenbook.wire.formats.openai_responses import Responses
from tokenbook.wire.names import short_name


class Endpoint(msgspec.Struct, frozen=True, gc=False):
    api: str
    path: str
    # None where calls may be billed but their replies cannot be read.
    format: type[Format] | None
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
_Routes = tuple[tuple[str, str, str, type[Format]], ...]

# Requests that cause a reply, and so a cost.
_CREATING: _Routes = (
    ("POST", rf"/{_BY_THE_PAGE}(/chat/completions)?", "extraction", Extraction),
    ("POST", r"/chat/completions", "chat", Chat),
    ("POST", r"(?<!/chat)/completions", "completions", Chat),
    ("POST", r"/embeddings", "embeddings", Embeddings),
    ("POST", r"/responses(/compact)?", "responses", Responses),
    ("POST", r"/(decisions|systemone)", "decisions", Responses),
    ("POST", r"/images(/(generations|edits|variations))?", "images", Images),
    ("POST", r"/audio/(transcriptions|translations)", "transcription", Transcription),
    ("POST", r"/audio/speech", "speech", Speech),
    ("POST", rf"/videos(/edits|/extensions|/{_ID}/remix)?", "videos", Video),
    ("POST", r"/v1/messages", "messages", Messages),
    ("POST", rf"/anthropic{_MODEL}(?<!count-tokens):(streamR|r)awPredict", "messages", Messages),
    ("POST", rf"{_MODEL}:(streamG|g)enerateContent", "generate_content", GenerateContent),
    ("POST", rf"{_MODEL}:(embedContent|batchEmbedContents)", "embeddings", GeminiEmbeddings),
    ("POST", r"/models/(?P<model>[^/]*embedding[^/]*):predict", "embeddings", GeminiEmbeddings),
    ("POST", r"/interactions", "interactions", Interactions),
    ("POST", r"/cachedContents", "cache", CacheCreation),
    ("POST", r"/(document-digitization|document-ai/[\w-]+|ocr)", "documents", Documents),
    ("POST", r"/(document-digitization/async|document-ai/async/[\w-]+)", "documents", DocumentJob),
    ("POST", rf"{_BEDROCK_MODEL}/converse(-stream)?", "converse", Converse),
    ("POST", rf"{_BEDROCK_MODEL}/invoke(-with-response-stream)?", "invoke_model", InvokeModel),
    ("POST", r"^/api/(chat|generate|embed)", "ollama", Ollama),
    ("POST", r"/(batches|batch/jobs)", "batch", Submission),
    ("POST", rf"{_MODEL}:(batchGenerateContent|asyncBatchEmbedContent)", "batch", Submission),
)  # fmt: skip

# Requests that are free themselves, but tell what an earlier one cost.
_FETCHING: _Routes = (
    ("GET", rf"/responses/{_ID}", "responses", Responses),
    ("POST", rf"/responses/{_ID}/cancel", "responses", Responses),
    ("GET", rf"/interactions/{_ID}", "interactions", Interactions),
    ("POST", rf"/interactions/{_ID}[/:]cancel", "interactions", Interactions),
    ("GET", rf"/videos/{_ID}", "videos", Video),
    ("GET", rf"/document-(digitization|ai)/requests/{_ID}", "documents", DocumentJob),
    ("PATCH DELETE", rf"/cachedContents/{_ID}", "cache", CacheChange),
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
