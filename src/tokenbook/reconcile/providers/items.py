"""Providers' words for what they bill, as our category, model, kind and tier.

An item that is not recognised stays `usage` with nothing else claimed. It is then in the total,
and no cause is made up for it.
"""

import re
from typing import Any, TypeVar

import msgspec

from tokenbook.model.usage import STANDARD_TIER
from tokenbook.providers.bills import BillCategory, BillLine

_Name = TypeVar("_Name", bound=str)


class Meaning(msgspec.Struct, frozen=True):
    category: BillCategory = "usage"
    model: str | None = None
    kind: str | None = None
    tier: str | None = None

    def line(self, **fields: Any) -> BillLine:
        return BillLine(**msgspec.structs.asdict(self), **fields)


# The first pattern that is found wins. All are tried on the text as `_words` spells it.
_CATEGORIES: dict[BillCategory, str] = {
    "tax": r"\b(tax(es)?|vat|gst)\b|부가(가치)?세|세금|세액",
    "credit": r"\b(credits?|refunds?|discounts?|coupons?|promotion(al)?)\b|크레딧|환불|할인|쿠폰",
    "other": r"\b(storage|vector stores?|containers?|code (interpreter|execution)|training|tuning"
    r"|adjustments?|rounding|scale tier|provisioned throughput|subscription|seats?"
    r"|session (usage|runtime)|node hours?|workbench)\b|스토리지|조정",
}
# Words that qualify an amount, as in "Solar Pro (VAT included)", and do not say what it is for.
_ASIDES = (
    r"\b(incl?|excl?|ex|including|excluding|before|after|with|without|net of|pre)\.? "
    r"(\d+ ?% )?(tax(es)?|vat|gst|credits?|discounts?)\b|\b(credit card|flex discount)\b"
    r"|(tax(es)?|vat|gst|부가(가치)?세|세금) ?(incl|excl|포함|미포함|별도|제외)"
)
_TOP_UP = (
    r"\b(top ?ups?|(auto ?)?(recharge|reload)|prepayment|credits? (purchased?|top ?up)"
    r"|(purchased?( of)?|buy|add(ed)?) (prepaid |api )?credits?)\b|^prepaid( \w+)? credits?$"
    r"|충전|선결제|크레딧 ?구매"
)
_FEES = {
    "storage": r"\bstorage\b",
    "container": r"\b(containers?|code interpreter)\b",
    "file_search": r"\bfile search\b",
    "maps_search": r"\bmaps\b",
    "web_search": r"\b(web search|search quer(y|ies))",
    "grounded_prompt": r"\bground(ing|ed)\b",
}
_TOKENS = {
    "cache_write_1h": r"\bcach(e|ed|ing)\b.*\b1 ?h",
    "cache_write_12h": r"\bcach(e|ed|ing)\b.*\b12 ?h",
    "cache_write": r"\bcach(e|ed|ing) (writes?|creation)\b",
    "cache_read": r"(?<!\bno )(?<!\bnon )\bcach(e|ed|ing)\b",
    "output": r"\boutput\b",
    "input": r"\b(input|uncached)\b",
}
_TIERS = {
    "auto": None,
    "default": STANDARD_TIER,
    "on_demand": STANDARD_TIER,
    "flex_discount": "flex",
    "priority_on_demand": "priority",
}
# Each one's id, and a pattern for its names. A Claude model on Vertex is a service of its own.
GOOGLE_SERVICES = {
    "gemini": ("AEFD-7695-64FA", "^(gemini|generative language) api$"),
    "vertex": ("C7E2-9256-1C43", "^(vertex ai$|claude )"),
}
_TIER_WORD = re.compile(r"\b(batch|flex|priority|ultrafast|fast)\b")
_MEDIUM = re.compile(r"\b(text|audio|image|video)\b")
_OPENAI_MODEL = re.compile(
    r"(ft[:-])?(gpt-|o\d\b|chatgpt-|codex-|text-|dall-e|whisper|tts-|sora|computer-use|omni-)\S*"
)
_CLAUDE = re.compile(r"claude (?:([a-z]+) (\d+(?:[. ]\d)?)|(\d+(?:[. ]\d)?) ([a-z]+))\b")
_GEMINI = re.compile(
    r"gemini (embedding(?: \d+)?|\d+(?:\.\d+)? (?!input|output|text)[a-z]+(?: lite)?"
    r"(?: (?:live|tts|native audio))?)"
)


def _words(*texts: str | None) -> str:
    return " ".join(re.split(r"[\s_-]+", " ".join(filter(None, texts)).lower())).strip()


def _first(patterns: dict[_Name, str], words: str) -> _Name | None:
    return next((name for name, pattern in patterns.items() if re.search(pattern, words)), None)


def is_top_up(text: str) -> bool:
    """Money that was paid in ahead. It is not usage, and makes no line."""
    return bool(re.search(_TOP_UP, _words(text)))


def category_of(text: str | None) -> BillCategory:
    return _first(_CATEGORIES, re.sub(_ASIDES, "", _words(text))) or "usage"


def tier_of(spelling: str | None, is_batch: bool = False, speed: str | None = None) -> str | None:
    """From a report's `service_tier`, with OpenAI's `batch` or Anthropic's `speed`."""
    if is_batch or (speed or "").lower() == "fast":
        return "batch" if is_batch else "fast"
    name = _words(spelling).replace(" ", "_").removesuffix("_tier")
    return _TIERS.get(name, name or None)


def token_kind(text: str | None) -> str | None:
    """Any provider's name for a type of token: `input_cached`, `input_no_cache`, `Cache Write`."""
    return _first(_TOKENS, _words(text))


def _tier_in(words: str) -> str | None:
    found = _TIER_WORD.search(words)
    return found[1] if found else None


def _in_medium(kind: str | None, words: str) -> str | None:
    found = _MEDIUM.search(words)
    has_own_kind = kind in ("input", "cache_read", "output") and found and found[1] != "text"
    return f"{kind}_{found[1]}" if found and has_own_kind else kind


def openai_item(
    line_item: str | None, model: str | None = None, token_type: str | None = None
) -> Meaning:
    """Such as `gpt-5.4, cached input` or `batch api | gpt-image-1 image, output`."""
    parts = re.split(r"[\s,|]+", (line_item or "").lower())
    named = next(filter(_OPENAI_MODEL.fullmatch, parts), None)
    model = model or named
    # A model's name has words of its own, such as `image` and `search`.
    words = _words(*(part for part in parts if part not in (named, model)))
    category = category_of(words)
    kind = token_kind(token_type) or token_kind(words)
    if category != "usage" or not kind:
        kind = _first(_FEES, words)
    if category == "usage" and not kind and "embedding" in (model or ""):
        kind = "input"
    return Meaning(category, model, _in_medium(kind, words), _tier_in(words))


def anthropic_model(name: str | None) -> str | None:
    """The API's spelling of `Claude Opus 4.6`. A name that is spelled so already stays."""
    if not name or name.startswith("claude-"):
        return name or None
    found = _CLAUDE.search(_words(name))
    if not found:
        return None
    family, version = found[1] or found[4], re.sub("[. ]", "-", found[2] or found[3])
    # The version came first until Claude 4.
    return f"claude-{version}-{family}" if version[0] in "23" else f"claude-{family}-{version}"


def anthropic_item(
    description: str | None = None,
    model: str | None = None,
    cost_type: str | None = None,
    token_type: str | None = None,
    tier: str | None = None,
    speed: str | None = None,
) -> Meaning:
    """`tier` is the API's `service_tier`, or the console's `usage_type`."""
    words = _words(cost_type, description)
    category = category_of(words)
    kind = _first(_FEES, words)
    if category == "usage" and not kind:
        kind = token_kind(token_type) or token_kind(description)
    served = tier_of(tier, speed="fast" if _tier_in(words) == "fast" else speed)
    return Meaning(
        category,
        anthropic_model(model) or model or anthropic_model(description),
        kind,
        STANDARD_TIER if served == "message" else served or _tier_in(words),
    )


def google_provider(service: str | None, service_id: str | None = None) -> str | None:
    """Which of our providers a service of Google Cloud is, if either."""
    for provider, (known_id, name) in GOOGLE_SERVICES.items():
        if service_id == known_id or re.search(name, _words(service)):
            return provider
    return None


def google_item(sku: str, cost_type: str | None = None, service: str | None = None) -> Meaning:
    """A SKU is free text, so its model is a best effort, with no `-preview` or date."""
    if (category := category_of(cost_type)) != "usage":
        return Meaning(category)
    words, model = _words(sku), anthropic_model(_words(sku, service))
    if found := _GEMINI.search(words):
        model = found[0].replace(" ", "-")
        before, after = words[: found.start()], words[found.end() :]
        # `image` after the name is the medium, unless a medium is given apart from it.
        rest = after.removeprefix(" image")
        if rest != after and _MEDIUM.search(before + rest):
            model, after = f"{model}-image", rest
        words = before + after
    kind = _first(_FEES, words)
    if not kind and not re.search(r"\bchar(acter)?s?\b", words):
        kind = _in_medium(token_kind(words), words)
    # Every other tier has SKUs of its own.
    tier = _tier_in(words) or (STANDARD_TIER if kind else None)
    return Meaning(category_of(words), model, kind, tier)
