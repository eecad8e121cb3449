"""The inputs that `write_fixtures.py` and the tests share. Each call is named by its session."""

import json

# Virtual keys with a known secret. Only their hashes are stored.
KEY_DIGITS = {"search": "1", "team": "2", "revoked": "3"}
INPUT_TOKENS = 1000
# Stand for the addresses of the test's own servers in the stored settings.
PROVIDER_ADDRESS, STORE_URL = "PROVIDER_ADDRESS", "STORE_URL"
# The rules that were off when most calls were rejected, so that those alerts are still to come.
RULES_OFF_UNTIL_THE_UPGRADE = '"refusal", "unpriced", '
ERASED_USER = "leaver@example.com"


def secret(key_name):
    return "tbk_" + KEY_DIGITS[key_name] * 48


def response(name, output_tokens=100, model="plain-model", input_tokens=INPUT_TOKENS, **usage):
    return {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "model": model,
        "choices": [
            {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "4"}}
        ],
        "usage": {"prompt_tokens": input_tokens, "completion_tokens": output_tokens, **usage},
    }


def exchange(name, day, body=None, url="https://api.openai.com/v1/chat/completions", **tags):
    """A line for `tokenbook import`."""
    line = {
        "time": f"{day}T12:00:00Z",
        "url": url,
        "status": 200,
        "body": json.dumps(body or response(name)),
        "tags": {"session": name, **tags},
    }
    return json.dumps(line) + "\n"


PRUNED_CALLS = "".join(
    exchange("pruned", "2026-10-05", response(f"pruned-{count}", count))
    for count in (100, 200, 300)
)
ERASED_CALL = exchange("erased", "2026-11-20", user=ERASED_USER)
