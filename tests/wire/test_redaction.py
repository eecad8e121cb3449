import base64
import json
import random

import pytest

from tokenbook.wire.redaction import Redactor, find_secrets

cleared = Redactor(["Bearer the-calls-own-key", "", "short"]).redact
VALUE = "Zq7" * 8


@pytest.mark.parametrize(
    "text",
    [
        "my key is the-calls-own-key",
        f"OPENAI_API_KEY=sk-proj-{VALUE}",
        f"키는sk-{VALUE}입니다",
        f"Authorization: Bearer {VALUE}",
        f"GH_TOKEN=github_pat_{VALUE}",
        f"-----BEGIN RSA PRIVATE KEY-----\nMIIE\n{VALUE}\n-----END RSA PRIVATE KEY-----",
        json.dumps(["-----BEGIN PRIVATE KEY-----\nMIIE\n" + VALUE]),
        f"postgres://app:{VALUE}@db.example/main",
        f"https://mcp.example/sse?api_key={VALUE}&x=1",
        json.dumps({"authorization_token": VALUE}),
        json.dumps({"body": json.dumps({"apiKey": VALUE})}),
        json.dumps({"text": f"keys:\nAIza{VALUE}"}),
    ],
)
def test_a_credential_is_redacted(text):
    assert "[redacted]" in cleared(text)
    assert VALUE not in cleared(text)
    assert "own-key" not in cleared(text)


@pytest.mark.parametrize(
    "text",
    ["a short risk-assessment-for-the-quarter", '{"max_tokens": "9", "token": 5}', "ACGT" * 500],
)
def test_ordinary_text_stays(text):
    assert cleared(text) == text


def test_encoded_media_inside_text_becomes_a_placeholder():
    data = base64.b64encode(random.Random(1).randbytes(5000)).decode()
    assert (
        cleared(f"see data:image/png;base64,{data}.") == "see data:image/png;base64,[encoded data]."
    )


def test_the_credentials_of_a_request_are_found_but_not_a_schemas_words():
    request = {
        "mcp_servers": [{"name": "crm", "authorization_token": "one"}],
        "tools": [
            {"type": "mcp", "authorization": "two", "headers": {"X-Own": "three"}},
            {"parameters": {"properties": {"password": {"description": "The password"}}}},
        ],
    }
    assert list(find_secrets(request)) == ["one", "two", "three"]
