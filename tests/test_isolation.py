"""A request for a host that is not on loopback ends at the suite's own dead end."""

import openai
import pytest

from tests.support.budgets import CHAT, capped
from tests.support.product import eventually


def hosts_asked_for(dead_end):
    return " ".join(visit.path for visit in dead_end.visits)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_from_an_sdk(dead_end, scheme):
    host = f"{scheme}-sdk.invalid"
    client = openai.OpenAI(base_url=f"{scheme}://{host}/v1", api_key="none", max_retries=0)
    with client, pytest.raises(openai.APIConnectionError):
        client.chat.completions.create(**capped())
    assert host in hosts_asked_for(dead_end)


def test_from_a_server_whose_settings_lose_their_loopback_addresses(product, provider, dead_end):
    with product.serving(provider.url) as server:
        assert server.request(CHAT, capped()).status == 200
        product.point_at("https://reloaded.invalid")
        eventually(lambda: server.request(CHAT, capped()).status == 502)
    assert "reloaded.invalid:443" in hosts_asked_for(dead_end)
    assert "127.0.0.1" not in hosts_asked_for(dead_end)
