"""The requests that a provider's key is lent for. What is not listed here is refused.

The meter knows an endpoint by the end of its path, which an admin path can be made to share. Here
the whole path must match.
"""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from tokenbook.keys.key import Grant

WEBSOCKET = "WEBSOCKET"

_ID = r"[^/:]+"
_ROOT = (
    r"(/(v\d\w*|api|openai|anthropic|inference|paas|beta|solar|upload|download))*"
    rf"(/projects/{_ID}/locations/{_ID})?(/publishers/{_ID})?"
    rf"(/deployments/(?P<deployment>{_ID})|/endpoints/openapi)?"
)
_MODEL = rf"/(?P<model>(models|tunedModels|endpoints)/{_ID})"
_ANY = "GET HEAD POST PUT PATCH DELETE"

# The methods, the path after its root, the grant that it takes, and whether it runs a model.
_LENT_FOR: tuple[tuple[str, str, Grant | None, bool], ...] = (
    ("POST", r"/models/count-tokens:rawPredict", "lookups", False),
    ("POST", r"(/models)?/((chat/|fim/)?completions|embeddings)", None, True),
    ("POST", r"/(responses(/compact)?|messages|interactions|decisions|systemone)", None, True),
    ("POST", r"/(images(/(generations|edits|variations))?|videos)", None, True),
    ("POST", r"/audio/(transcriptions|translations|speech)", None, True),
    ("POST", rf"{_MODEL}:((streamG|g)enerateContent|(streamR|r)awPredict|predict)", None, True),
    ("POST", rf"{_MODEL}:(embedContent|batchEmbedContents)", None, True),
    ("POST", r"/(information-extraction|document-classification)(/chat/completions)?", None, True),
    ("POST", r"/(document-digitization(/async)?|document-ai(/async)?/[\w-]+|ocr)", None, True),
    ("POST", r"/model/(?P<model>.+)/(converse|invoke)((-with-response)?-stream)?", None, True),
    ("POST", r"/(chat|generate|embed)", None, True),
    (WEBSOCKET, r"/(realtime|live/sessions)", None, True),
    # These name their model in a message.
    (WEBSOCKET, r"/responses|/ws/google\.[\w.]+[./]BidiGenerateContent", None, False),
    ("POST", r"/((messages/)?batches|batch/jobs)", "batches", True),
    ("POST", rf"{_MODEL}:(batchGenerateContent|asyncBatchEmbedContent)", "batches", True),
    (_ANY, r"/((messages/)?batches|batch/jobs)(/.+)?", "batches", False),
    ("POST", rf"{_MODEL}:(countTokens|computeTokens)", "lookups", False),
    ("POST", r"/(messages/count_tokens|responses/input_tokens|moderations)", "lookups", False),
    ("GET", r"/(models(/[^/]+)?|tags)", "lookups", False),
    ("POST", rf"/(cachedContents|videos/(edits|extensions|{_ID}/remix))", "stored", True),
    ("POST", rf"/(responses|interactions)/{_ID}[/:]cancel", "stored", False),
    ("GET DELETE", r"/(responses|interactions|videos|chat/completions)(/.+)?", "stored", False),
    ("GET PATCH DELETE", rf"/cachedContents(/{_ID})?", "stored", False),
    ("GET", r"/document-(digitization|ai)/requests(/.+)?", "stored", False),
    (_ANY, r"/conversations(/.+)?", "stored", False),
    (_ANY, r"/(files|uploads|vector_stores|fileSearchStores)([/:].+)?", "files", False),
)  # fmt: skip

_is_plain = re.compile(r"(/(?!\.+(/|$))[\w.:@~=+,-]+)+", re.ASCII).fullmatch
_BEDROCK_ARN = re.compile(r"^/model/arn(:|%3[Aa])[^/]+")
_SIGNS = re.compile(r"%(3A|40)", re.IGNORECASE)


class EndpointAccess(NamedTuple):
    grant: Grant | None
    runs_model: bool
    # Those that the path names.
    models: tuple[str, ...]


@lru_cache(maxsize=1024)
def plain_path(raw_path: str) -> str | None:
    """None if servers could differ on what it means: dot segments, doubled or encoded slashes."""
    path = _BEDROCK_ARN.sub(lambda arn: unquote(arn[0]), raw_path)
    path = _SIGNS.sub(lambda sign: unquote(sign[0]), path)
    if path.startswith("//ws/"):  # As Google's SDKs write it.
        path = path[1:]
    return path if _is_plain(path) else None


@lru_cache(maxsize=1024)
def endpoint_access(method: str, path: str) -> EndpointAccess | None:
    for methods, rest, grant, runs_model in _LENT_FOR:
        if method in methods.split() and (found := re.fullmatch(f"{_ROOT}(?:{rest})", path)):
            named = found["deployment"], found.groupdict().get("model")
            return EndpointAccess(grant, runs_model, tuple(filter(None, named)))
    return None
