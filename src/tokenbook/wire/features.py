"""The keys and values, in any API's spelling, that make a request cost more than its text."""

import re

_IS = r'"\s*:\s*'
_STRING, _END, _SUFFIX = f'{_IS}"', '"', r'\w*"'
_FILE_KEYS = (
    "url image_url file_url document_url video_url audio_url data Data file_?[dD]ata bytes file_id "
    "uri Uri file_?[uU]ri input_audio"
)
_SERVER_TOOLS = (
    "file_?[sS]earch web_fetch url_?[cC]ontext mcp advisor image_generation "
    "code_?(?:interpreter|[eE]xecution) tool_search computer"
)
# A feature, the starts of the strings that show it, and what must follow.
_SIGNS = (
    ("file", _FILE_KEYS, _STRING),
    ("file", "images", rf'{_IS}\[\s*"'),
    ("item", "item_reference", _END),
    ("reasoning_id", "id", f"{_STRING}rs_"),
    ("reasoning", "encrypted_content", _STRING),
    ("cache", "cache_control cachePoint", _END),
    ("long_cache", "ttl", f'{_STRING}1h"'),
    ("audio", "audio input_audio", '["/]'),
    ("search", "web_search openrouter:web_search enable_web_search google_?[sS]earch", _SUFFIX),
    ("search", "id", f'{_STRING}web"'),
    ("server_tool", _SERVER_TOOLS, _SUFFIX),
    ("tools", "tools toolConfig", rf'{_IS}[\[{{]\s*[{{"]'),
    ("instructions", "citations json_schema", _END),
    ("instructions", "mode", f'{_STRING}pro"'),
)
_EACH = [(name, start, rest) for name, starts, rest in _SIGNS for start in starts.split()]
# Matches the start of every key that may show a feature.
FEATURE_KEYS = "|".join(start if rest == _SUFFIX else rf"{start}\b" for _, start, rest in _EACH)
# A quote inside a string is escaped, so only the request's own structure can match, at any depth.
# The engine passes over a choice quickly if it begins with a letter, so its group comes last.
_CHOICES = "|".join(f"{start}{rest}()" for _, start, rest in _EACH)
find_feature = re.compile(rf'"(?=[a-zA-Z])(?<!\\")(?:{_CHOICES})'.encode()).search


def feature_of(match: re.Match[bytes]) -> str:
    return _EACH[(match.lastindex or 0) - 1][0]
