"""The likely size of a request's prompt. `bounds` gives the most that it can be."""

import re
from functools import lru_cache
from typing import Any

import msgspec

from tokenbook.model.estimate import MAX_SIZE, EstimateBasis
from tokenbook.providers.images import image_rule
from tokenbook.providers.model_habits import habits_of
from tokenbook.providers.registry import bare_model_name
from tokenbook.wire.counts import largest_count
from tokenbook.wire.decoding import as_list, dig
from tokenbook.wire.media import read_media
from tokenbook.wire.output_cap import OutputSettings
from tokenbook.wire.prompt_bound import fingerprint
from tokenbook.wire.request import PromptLayout
from tokenbook.wire.token_count import estimate_tokens

# The fields that hold the text of a request that has no prompt layout, such as for embeddings.
_PLAIN_LAYOUT = PromptLayout(messages=("input", "content", "requests", "instances", "prompt"))
# The schema of a structured answer is added to the prompt.
_SCHEMAS = (
    "response_format.json_schema",
    "text.format.schema",
    "output_config.format",
    "output_format",
)
# Each of these turns reasoning on, unless it has one of the values that turn it off.
_REASONING = (
    "reasoning_effort", "reasoning.effort", "reasoning.max_tokens", "reasoning.enabled",
    "thinking.type", "additionalModelRequestFields.thinking.type",
    "generationConfig.thinkingConfig.thinkingBudget",
    "generationConfig.thinkingConfig.thinkingLevel",
    "generationConfig.thinkingConfig.thinking_budget", "generation_config.thinking_level",
)  # fmt: skip
_NO_REASONING = ("none", "minimal", "MINIMAL", "disabled", 0)
# The model is not shown the values of these keys.
_UNSEEN = re.compile(
    r"type|role|status|model|detail|format|(?:mime|media)_?[tT]ype|(?:.*_)?id|.*Id|.*[sS]ignature"
    r"|encrypted_(?:content|index)|task_?[tT]ype"
)
_FILE = re.compile(r"data|bytes|url|(?:image|file|document)_?(?:[uU]r[il]|data|id)|uri")
# These hold a tool call's arguments or its result, which the model is shown as JSON.
_JSON_KEYS = ("args", "response", "json")
_MESSAGE_TOKENS = 4
_SEARCH_RESULT_TOKENS = 800
_MIN_FILE_CHARACTERS = 64
_OTHER_FILE = re.compile(r"pdf|audio|video|youtu|input_file|document")
# For an image whose size the request does not show, and for a page, which has text besides.
_USUAL_PIXELS = (1024, 768)
_PAGE_TEXT_TOKENS = 500
# For any other file whose size it does not show.
_FILE_TOKENS = 2000
_TOKENS_PER_SECOND = {"audio": 25, "video": 260}
# `read_media` gives the longest that compressed audio can be. It is usually several times shorter.
_USUAL_AUDIO_BYTES_PER_SECOND = 8000


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> str:
    if key in ("cache_control", "cachePoint"):
        return "cache"
    return "file" if _FILE.fullmatch(key) else "unseen" if _UNSEEN.fullmatch(key) else "text"


def _image_tokens(model: str, pixels: tuple[int, int] | None, detail: object = "") -> int:
    rule = image_rule(model)
    if rule.least:  # The rule is only an upper bound.
        usual = habits_of(model).image_tokens
        by_area = pixels[0] * pixels[1] // rule.patch_pixels**2 if pixels else usual
        return min(usual, by_area + 1) if rule.max_patches else usual
    return rule.tokens(pixels or _USUAL_PIXELS, str(detail))


def _is_link(value: str, part: dict[str, Any]) -> bool:
    return "://" in value[:200] or value == part.get("file_id")


def _is_linked_file(value: str, part: dict[str, Any]) -> bool:
    """Whether this names a file that is not an image, and so may be of any size."""
    label = f"{value[:200]} {part.get('mimeType')} {part.get('type')}"
    return _is_link(value, part) and bool(_OTHER_FILE.search(label))


def _file_tokens(model: str, value: str, part: dict[str, Any]) -> int | None:
    """Return the tokens of a file or a link to one, or None if the value is text after all."""
    start = value[:200]
    if " " in start:
        return None
    if _is_linked_file(value, part):
        return _FILE_TOKENS
    if _is_link(value, part):
        # A tool's result may be full of links that nobody fetches.
        is_text = "url" in part and not part.keys() <= {"url", "detail", "type"}
        return None if is_text else _image_tokens(model, None, part.get("detail"))
    if len(value) < _MIN_FILE_CHARACTERS and not start.startswith("data:"):
        return None
    media = read_media(memoryview(value.encode(errors="replace"))[start.find(",") + 1 :])
    if media.kind == "image" or start.startswith("data:image"):
        return _image_tokens(model, media.pixels, part.get("detail"))
    if media.extent is None:
        return _FILE_TOKENS
    if media.kind == "pdf":
        return media.extent * (_PAGE_TEXT_TOKENS + min(_image_tokens(model, None), 1000))
    if media.kind == "text":
        return media.extent // 4
    seconds = min(media.extent, 1 + len(value) // _USUAL_AUDIO_BYTES_PER_SECOND)
    return (seconds if media.kind == "audio" else media.extent) * _TOKENS_PER_SECOND[media.kind]


class _Prompt:
    """Adds up the parts of a prompt, in any API's shape."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.texts: list[str] = []
        self.other_tokens = self.file_tokens = 0
        self.cache_write: Any = None
        self.has_answers = False
        # The ids and links of input whose size the request does not show.
        self.references: list[object] = []

    def add_json(self, value: Any) -> None:
        if value:
            self.other_tokens += estimate_tokens(msgspec.json.encode(value))

    def add(self, parts: list[Any]) -> None:
        while parts:
            part = parts.pop()
            if isinstance(part, str):
                self.texts.append(part)
            elif isinstance(part, list):
                parts += part
            elif isinstance(part, dict):
                parts += self._open(part)
            else:  # A prompt may be a list of token ids.
                self.other_tokens += type(part) is int

    def _open(self, part: dict[str, Any]) -> list[Any]:
        """Count what an object adds by itself, and return the values that remain to be counted."""
        if "role" in part:
            self.other_tokens += _MESSAGE_TOKENS
            self.has_answers |= part["role"] in ("assistant", "model")
        if (part_type := part.get("type")) == "web_search_result":  # It is sent back encrypted.
            self.file_tokens += _SEARCH_RESULT_TOKENS
        elif part_type == "item_reference":
            self.references.append(part.get("id"))
        rest = []
        for key, value in part.items():
            kind = _kind_of(key[:40])
            if type(value) is str and kind in ("text", "unseen"):  # As nearly all are.
                if kind == "text":
                    rest.append(value)
                continue
            is_file = kind == "file" and isinstance(value, str)
            if is_file and (tokens := _file_tokens(self.model, value, part)) is not None:
                self.file_tokens += tokens
                if _is_linked_file(value, part):
                    self.references.append(value)
            elif kind == "cache" and value:
                is_long = dig(value, "ttl") == "1h" or self.cache_write == "cache_write_1h"
                self.cache_write = "cache_write_1h" if is_long else "cache_write"
            elif isinstance(value, dict) and (
                key in _JSON_KEYS or (key == "input" and "name" in part)
            ):
                self.add_json(value)
            elif kind != "unseen":
                rest.append(value)
        return rest


def measure_request(
    request: dict[str, Any], layout: PromptLayout | None, output: OutputSettings | None, model: str
) -> EstimateBasis:
    """Return what a decoded request shows about its call's usage."""

    def field(path: str) -> Any:
        value = dig(request, *path.split("."))
        return output.with_names(path, value) if output else value

    layout, prompt = layout or _PLAIN_LAYOUT, _Prompt(bare_model_name(model))
    parts = [*map(request.get, (*layout.system, *layout.messages))]
    prompt.add([*parts, {"cache_control": request.get("cache_control")}])
    tools = [*filter(None, map(request.get, (*layout.tools, layout.tools_inside or "")))]
    for definition in (*tools, *map(field, _SCHEMAS)):
        prompt.add_json(definition)
    text = " ".join(prompt.texts).encode(errors="replace")
    cap = largest_count(*map(field, output.caps)) if output else None
    answers = largest_count(*map(field, output.answers)) if output else None
    asked = [value for value in map(field, _REASONING) if value is not None]
    for named in filter(None, map(request.get, layout.stored_ids)):
        is_object = isinstance(named, dict)
        prompt.references.append((named.get("id"), named.get("version")) if is_object else named)
    references = [ascii(each).encode() for each in prompt.references]
    has_stored_prompt = bool(references) or any(map(request.get, layout.stored))
    has_prompt = any(parts) or has_stored_prompt
    return EstimateBasis(
        # A request with no prompt at all is one from a recording that has left it out.
        prompt_tokens=estimate_tokens(text) + prompt.other_tokens if has_prompt else None,
        file_tokens=min(prompt.file_tokens, MAX_SIZE),
        has_tools=bool(tools),
        has_stored_prompt=has_stored_prompt,
        stored_key=fingerprint(references) if references else None,
        cache_write=prompt.cache_write,
        is_follow_up=prompt.has_answers,
        max_output_tokens=cap and min(cap * (answers or 1), MAX_SIZE),
        has_own_cap=bool(cap),
        reasons=asked[0] not in _NO_REASONING if asked else None,
    )


def marked_for_caching(request: dict[str, Any], layout: PromptLayout) -> dict[str, Any]:
    """Return a request with only the blocks of the prompt up to its last cache mark.

    The prompt's last block is always left out, since it is new in each call.
    """
    blocks: list[tuple[str, Any]] = []
    for name in (*layout.tools, layout.tools_inside or "", *layout.system, *layout.messages):
        for part in as_list(request.get(name)):
            content = part.get("content", part) if isinstance(part, dict) else part
            blocks += [(name, block) for block in as_list(content)]
    marks = [index for index, (_, block) in enumerate(blocks) if _has_cache_mark(block)]
    end = len(blocks) if request.get("cache_control") else max(marks, default=-1) + 1
    # Bedrock's mark is a block of its own, after the one that it marks.
    last = len(blocks) - 1 - bool(blocks and dig(blocks[-1][1], "cachePoint"))
    marked: dict[str, list[Any]] = {}
    for name, block in blocks[: min(end, last)]:
        marked.setdefault(name, []).append(block)
    return marked


def _has_cache_mark(block: Any) -> bool:
    prompt = _Prompt("")
    prompt.add([block])
    return prompt.cache_write is not None
