"""The providers that tokenbook knows, and where they are."""

import re

import msgspec

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
# As Ollama and other self-hosted servers make them, whatever name the user gives the host.
_SMALL_NUMBER_ID = re.compile(r"(chat)?cmpl-\d{1,6}")


class Provider(msgspec.Struct, frozen=True):
    name: str
    # Where the proxy sends `/<name>/...` unless the settings say otherwise.
    base_url: str | None = None
    # Matches its host names, if more than that URL's. A group named `region` captures a region.
    hosts: str | None = None
    # The tables of genai-prices that hold its models, in the order that they are searched.
    price_tables: tuple[str, ...] = ()
    # Whose errors its SDKs can read: openai, anthropic, gemini or bedrock.
    error_shape: str = "openai"
    accepts_include_usage: bool = True
    # False where ids are short and repeat, so that they cannot tell replies apart.
    has_unique_ids: bool = True
    # Where it takes an OpenAI chat request; None if that needs more than a model's name.
    chat_path: str | None = "/v1/chat/completions"
    # Matches the start of the names of the models that it makes.
    models: str | None = None
    # Where its own API takes a key, if not as a bearer; and how its keys begin, where that is sure.
    key_header: str | None = None
    key_prefixes: tuple[str, ...] = ()

    def makes(self, model: str) -> bool:
        return bool(self.models and re.match(self.models, model))

    def unique_id(self, reply_id: str | None, is_live: bool) -> str | None:
        """A reply's id, if it can be trusted to be that reply's alone."""
        if is_live and self.name not in PROVIDERS and _SMALL_NUMBER_ID.fullmatch(reply_id or ""):
            return None
        return reply_id if self.has_unique_ids else None

    def match_host(self, host: str) -> re.Match[str] | None:
        own = re.escape((self.base_url or "").partition("//")[2])
        return re.fullmatch(self.hosts or own, host)


_AZURE_HOSTS = (
    r"[\w-]+\.((openai|cognitiveservices|(services|models)\.ai)\.azure\.com|azure-api\.net)"
)
_OPENAI_MODELS = (
    r"(ft:)?(gpt-(?!oss)|o\d(-|$)|chatgpt-|codex-|text-embedding-(3|ada)|dall-e|whisper-1|sora-"
    r"|computer-use-|davinci-|babbage-)"
)
# fmt: off
PROVIDERS = {provider.name: provider for provider in (
    Provider("openai", "https://api.openai.com", r"((?P<region>\w\w)\.)?api\.openai\.com",
             ("openai",), models=_OPENAI_MODELS,
             key_prefixes=("sk-proj-", "sk-svcacct-", "sk-admin-")),
    Provider("anthropic", "https://api.anthropic.com",
             r"api\.anthropic\.com|claude\.googleapis\.com|aws-external-anthropic\..+\.api\.aws",
             ("anthropic",), "anthropic", models="claude-", key_header="x-api-key",
             key_prefixes=("sk-ant-",)),
    Provider("gemini", "https://generativelanguage.googleapis.com", None, ("google",), "gemini",
             models="gemini-|gemma-", key_header="x-goog-api-key", key_prefixes=("AIza",)),
    Provider("vertex", "https://aiplatform.googleapis.com",
             r"((?P<region>[\w-]+)-)?aiplatform(\.\w+\.rep)?\.googleapis\.com",
             ("google", "anthropic"), "gemini", chat_path=None),
    Provider("upstage", "https://api.upstage.ai", r"(kr\.)?api\.upstage\.ai", models="solar-",
             key_prefixes=("up_",)),
    Provider("azure", None, _AZURE_HOSTS,
             ("azure", "openai", "anthropic", "deepseek", "x-ai", "moonshotai"),
             chat_path="/openai/v1/chat/completions"),
    Provider("bedrock", None, r"bedrock-(runtime(-fips)?\..+\.amazonaws\.com|mantle\..+\.api\.aws)",
             ("aws",), "bedrock", chat_path="/openai/v1/chat/completions"),
    Provider("openrouter", "https://openrouter.ai", r"(\w+\.)?openrouter\.ai", ("openrouter",),
             chat_path="/api/v1/chat/completions", key_prefixes=("sk-or-",)),
    Provider("xai", "https://api.x.ai", r"([\w-]+\.)?api\.x\.ai", ("x-ai",), models="grok-",
             key_prefixes=("xai-",)),
    Provider("deepseek", "https://api.deepseek.com", None, ("deepseek",),
             models="deepseek-(chat|reasoner)$"),
    Provider("groq", "https://api.groq.com", None, ("groq",),
             chat_path="/openai/v1/chat/completions", key_prefixes=("gsk_",)),
    Provider("mistral", "https://api.mistral.ai", r"(api|codestral)\.mistral\.ai", ("mistral",),
             accepts_include_usage=False, models="(mistral|codestral|magistral|ministral)-"),
    Provider("ollama", "http://127.0.0.1:11434", r"(localhost|127\.0\.0\.1):11434",
             has_unique_ids=False),
    Provider("ollama-cloud", "https://ollama.com", has_unique_ids=False),
    Provider("perplexity", "https://api.perplexity.ai", None, ("perplexity",),
             accepts_include_usage=False, chat_path="/chat/completions", models="sonar"),
    Provider("venice", "https://api.venice.ai", chat_path="/api/v1/chat/completions"),
    Provider("cerebras", "https://api.cerebras.ai", None, ("cerebras",)),
    Provider("doubleword", "https://api.doubleword.ai", None, ("doubleword",)),
    Provider("fireworks", "https://api.fireworks.ai", None, ("fireworks",),
             chat_path="/inference/v1/chat/completions"),
    Provider("together", "https://api.together.xyz", r"api\.together\.(xyz|ai)", ("together",)),
    Provider("voyage", "https://api.voyageai.com", None, ("voyageai",), chat_path=None),
    Provider("zai", "https://api.z.ai", None, ("zai",), chat_path="/api/paas/v4/chat/completions"),
)}
# fmt: on
# The providers that serve one maker's own APIs, and so share its rules.
OPENAI_HOSTS = ("openai", "azure")
GOOGLE_HOSTS = ("gemini", "vertex")


def provider_named(name: str) -> Provider:
    """Any other name is a host that is taken to follow OpenAI's shapes."""
    return PROVIDERS.get(name) or Provider(name)


def identify_host(host: str, port: int | None = None) -> tuple[Provider | None, str | None]:
    """The provider at a host name, and the region that the name implies."""
    for provider in PROVIDERS.values():
        if found := provider.match_host(host) or provider.match_host(f"{host}:{port}"):
            return provider, found.groupdict().get("region")
    return None, None
