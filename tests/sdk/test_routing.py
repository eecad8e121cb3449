"""Which provider a tracked call is attributed to when all of them are set to one address."""

import httpx2
import pytest

GEMINI_USAGE = {"usageMetadata": {"promptTokenCount": 7, "totalTokenCount": 7}}
OLLAMA_USAGE = {"model": "llama3", "prompt_eval_count": 7, "eval_count": 2}
OPENAI_USAGE = {"model": "text-embedding-3-small", "usage": {"prompt_tokens": 7}}


@pytest.mark.parametrize(
    ("path", "response", "name", "api"),
    [
        ("/v1beta/models/gemini-embedding-2:embedContent", GEMINI_USAGE, "gemini", "embeddings"),
        ("/v1beta/models/embedding-001:batchEmbedContents", GEMINI_USAGE, "gemini", "embeddings"),
        ("/api/chat", OLLAMA_USAGE, "ollama", "ollama"),
        ("/api/embed", OLLAMA_USAGE, "ollama", "ollama"),
        ("/v1/embeddings", OPENAI_USAGE, "openai", "embeddings"),
    ],
)
def test_a_call_belongs_to_the_maker_of_its_api(tracked, provider, path, response, name, api):
    provider.answer = lambda visit: visit.respond(response)
    httpx2.post(provider.url + path, json={}, trust_env=False)
    (call,) = tracked.rows()
    assert (call.provider, call.api, call.input_tokens) == (name, api, 7)
