"""Finding a provider by its key, and what is derived from the profiles."""

import pytest

from tokenbook.config.settings import Settings
from tokenbook.providers.registry import setup_lines
from tokenbook.translate.routing import ChatRejected, key_headers

ACCOUNTS = {account.path_name: account for account in Settings().accounts()}


@pytest.mark.parametrize("host", ["gemini", "vertex"])
def test_a_google_access_token_may_be_sent_to_both_of_googles_hosts(host):
    assert key_headers("ya29.1", ACCOUNTS[host]) == [("authorization", "Bearer ya29.1")]


@pytest.mark.parametrize(("key", "host"), [("ya29.1", "openai"), ("sk-ant-1", "vertex")])
def test_a_key_is_not_sent_to_another_provider(key, host):
    with pytest.raises(ChatRejected, match="nothing was sent"):
        key_headers(key, ACCOUNTS[host])


def test_the_setup_lines_point_each_featured_sdk_at_the_proxy():
    assert setup_lines("http://proxy") == {
        "OpenAI": "OPENAI_BASE_URL=http://proxy/openai/v1",
        "Anthropic": "ANTHROPIC_BASE_URL=http://proxy/anthropic",
        "Gemini": "GOOGLE_GEMINI_BASE_URL=http://proxy/gemini",
        "Upstage": 'base_url="http://proxy/upstage/v1"',
    }
