"""Keeps knowledge of single providers and APIs out of shared logic.

Shared code must ask a provider's profile or an API's format spec. Comments, docstrings and
messages for people may name a provider. Identifiers, imports and values may not.
"""

import ast
import re
from pathlib import Path

import pytest

import tokenbook
from tokenbook.providers.registry import PROVIDERS
from tokenbook.wire.routes import APIS

SOURCE = Path(tokenbook.__file__).parent
# The code that is about particular providers by its nature.
SPECIFIC_BY_NATURE = {
    "providers/": "the profiles",
    "wire/formats/": "the format specs",
    "wire/batches.py": "the format spec of every provider's batch API",
    "wire/plain_turns.py": "the shapes of the turns of every API",
    "translate/": "converts OpenAI's chat format to Gemini's and Anthropic's",
    "reconcile/providers/": "reads each provider's bills",
    "metering/coding_agents.py": "reads each coding agent's requests",
    "importers/agents/": "reads each coding agent's logs",
    "importers/history/trackers.py": "reads each tracker's export",
    "importers/lines.py": "holds the table of those readers",
    "importers/span_attributes.py": "lists the attribute names that each library writes",
    "sdk/chat_client.py": "plugs into OpenAI's SDK",
    "sdk/code_location.py": "lists the libraries whose frames are not the user's",
    "sdk/record.py": "unpacks boto3's response objects",
    "sdk/run/agents/": "reads each coding agent's settings",
    "sdk/run/own_defaults.py": "lists the client libraries whose default is their provider",
    "demo/": "sample data",
}
# An example that an error message quotes.
ALLOWED = {"OPENAI_API_KEY"}
# "together" is left out because it is an ordinary word, and is found only as a whole value.
PROVIDER_WORDS = {*PROVIDERS, "google", "claude"} - {"together"}
# "batch" and "unknown" are not particular to a provider, and are also a tier and a status.
API_NAMES = {spec.name for spec in APIS} - {"batch", "unknown"}


def is_named(text):
    in_words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", text).lower()
    return text in PROVIDERS or re.search(rf"(?<![a-z])({'|'.join(PROVIDER_WORDS)})", in_words)


def strings_in(node):
    return [n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and type(n.value) is str]


def mentions(source):
    """Yield the line and the text of each use of a provider's name, or branch on an API's."""
    for node in ast.walk(ast.parse(source)):
        names = [getattr(node, field, None) for field in ("id", "attr", "name", "arg", "module")]
        if isinstance(node, ast.Constant) and type(node.value) is str and " " not in node.value:
            names.append(node.value)
        yield from ((node.lineno, name) for name in names if type(name) is str and is_named(name))
        if isinstance(node, ast.Compare) and re.search(r"\bapi\b|spec\.name", ast.unparse(node)):
            yield from ((node.lineno, text) for text in strings_in(node) if text in API_NAMES)
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            listed = [e.value for e in node.elts if isinstance(e, ast.Constant)]
            if len(listed) > 1 and API_NAMES.issuperset(listed):
                yield node.lineno, ", ".join(listed)


def test_shared_logic_names_no_provider_and_branches_on_no_api():
    paths = (path.relative_to(SOURCE).as_posix() for path in sorted(SOURCE.rglob("*.py")))
    found = [
        f"{path}:{line}: {text}"
        for path in paths
        if not path.startswith(tuple(SPECIFIC_BY_NATURE))
        for line, text in mentions((SOURCE / path).read_text("utf-8"))
        if text not in ALLOWED
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("place", SPECIFIC_BY_NATURE)
def test_each_exception_is_still_needed(place):
    files = (SOURCE / place).rglob("*.py") if place.endswith("/") else [SOURCE / place]
    assert any(any(mentions(file.read_text("utf-8"))) for file in files)


@pytest.mark.parametrize(
    "code",
    [
        'provider == "bedrock"',
        'HOSTS = ("together",)',
        'headers.get("x-gemini-service-tier")',
        "from tokenbook.providers.openai import OPENAI",
        "class OpenAIQuirk: ...",
        "def f(is_vertex): ...",
        'call.api in ("invoke_model", "other")',
        'TEXT = {"chat", "converse"}',
    ],
)
def test_the_check_finds(code):
    assert list(mentions(code))
