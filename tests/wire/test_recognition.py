"""Responses without a URL that more than one API could have sent."""

import json

import pytest

from tokenbook.wire.decoding import LazyObject
from tokenbook.wire.recognition import incomplete_reason, recognize_response
from tokenbook.wire.spec import STREAM_PIECE

COUNTS = {"input_tokens": 10, "output_tokens": 5}
BY_MEDIUM = COUNTS | {"input_tokens_details": {"text_tokens": 10}}
CHAT_COUNTS = {"prompt_tokens": 10, "completion_tokens": 5}


def response(**fields):
    return LazyObject(json.dumps(fields).encode())


@pytest.mark.parametrize(
    ("fields", "api"),
    [
        ({"model": "gpt-image-1", "data": [{}], "usage": BY_MEDIUM}, "images"),
        ({"model": "gpt-5", "usage": BY_MEDIUM}, "responses"),
        ({"model": "m", "text": "Hi", "usage": BY_MEDIUM | {"type": "tokens"}}, "transcription"),
        ({"model": "claude-haiku-4-5", "usage": COUNTS}, "messages"),
        ({"model": "claude-haiku-4-5", "usage": COUNTS | CHAT_COUNTS}, "chat"),
        ({"object": "video", "data": [], "usage": CHAT_COUNTS}, "videos"),
    ],
)
def test_the_most_specific_evidence_decides_the_api(fields, api):
    assert recognize_response(response(**fields)).name == api


def test_an_unfinished_response_is_noticed_whichever_api_it_is_taken_for():
    opening = response(model="kimi-k2", stop_reason=None, usage=COUNTS)
    assert recognize_response(opening).name == "responses"
    assert incomplete_reason(opening) == STREAM_PIECE
