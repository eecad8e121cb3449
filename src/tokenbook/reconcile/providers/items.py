"""Classifies the text of a bill's items by category, kind of usage and tier.

An item that is not recognised is `usage` with no kind or tier. It then counts in the total, but
gives no evidence for any cause of a gap.
"""

import re
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict

from tokenbook.model.usage import STANDARD_TIER
from tokenbook.providers.bills import BillCategory, BillLine
from tokenbook.reconcile.hints import SpanMs

_Name = TypeVar("_Name", bound=str)


class ItemType(msgspec.Struct, frozen=True):
    """What a bill's item is for, in the ledger's terms."""

    category: BillCategory = "usage"
    model: str | None = None
    kind: str | None = None
    tier: str | None = None

    def line(self, span: SpanMs, item: str, **fields: Any) -> BillLine:
        return BillLine(start_ms=span[0], end_ms=span[1], item=item, **asdict(self), **fields)


# The first pattern that matches wins. All patterns apply to the output of `normalize_words`.
_CATEGORIES: dict[BillCategory, str] = {
    "tax": r"\b(tax(es)?|vat|gst)\b|부가(가치)?세|세금|세액",
    "credit": r"\b(credits?|refunds?|discounts?|coupons?|promotion(al)?)\b|크레딧|환불|할인|쿠폰",
    "other": r"\b(storage|vector stores?|containers?|code (interpreter|execution)|training|tuning"
    r"|adjustments?|rounding|scale tier|provisioned throughput|subscription|seats?"
    r"|session (usage|runtime)|node hours?|workbench)\b|스토리지|조정",
}
# Phrases such as "VAT included" qualify an amount, and do not say what it is for.
_QUALIFIERS = (
    r"\b(incl?|excl?|ex|including|excluding|before|after|with|without|net of|pre)\.? "
    r"(\d+ ?% )?(tax(es)?|vat|gst|credits?|discounts?)\b|\b(credit card|flex discount)\b"
    r"|(tax(es)?|vat|gst|부가(가치)?세|세금) ?(incl|excl|포함|미포함|별도|제외)"
)
_TOP_UP = (
    r"\b(top ?ups?|(auto ?)?(recharge|reload)|prepayment|credits? (purchased?|top ?up)"
    r"|(purchased?( of)?|buy|add(ed)?) (prepaid |api )?credits?)\b|^prepaid( \w+)? credits?$"
    r"|충전|선결제|크레딧 ?구매"
)
_FEE_KINDS = {
    "storage": r"\bstorage\b",
    "container": r"\b(containers?|code interpreter)\b",
    "file_search": r"\bfile search\b",
    "maps_search": r"\bmaps\b",
    "web_search": r"\b(web search|search quer(y|ies))",
    "grounded_prompt": r"\bground(ing|ed)\b",
}
_TOKEN_KINDS = {
    "cache_write_1h": r"\bcach(e|ed|ing)\b.*\b1 ?h",
    "cache_write_12h": r"\bcach(e|ed|ing)\b.*\b12 ?h",
    "cache_write": r"\bcach(e|ed|ing) (writes?|creation)\b",
    "cache_read": r"(?<!\bno )(?<!\bnon )\bcach(e|ed|ing)\b",
    "output": r"\boutput\b",
    "input": r"\b(input|uncached)\b",
}
_TIER_ALIASES = {
    "auto": None,
    "default": STANDARD_TIER,
    "on_demand": STANDARD_TIER,
    "flex_discount": "flex",
    "priority_on_demand": "priority",
}
_TIER_WORD = re.compile(r"\b(batch|flex|priority|ultrafast|fast)\b")
MODALITY_WORD = re.compile(r"\b(text|audio|image|video)\b")


def normalize_words(*texts: str | None) -> str:
    """Join the texts in lower case, with one space in place of hyphens and underscores."""
    return " ".join(re.split(r"[\s_-]+", " ".join(filter(None, texts)).lower())).strip()


def _first_match(patterns: dict[_Name, str], words: str) -> _Name | None:
    return next((name for name, pattern in patterns.items() if re.search(pattern, words)), None)


def is_top_up(text: str) -> bool:
    """Whether an item is a prepayment. Those are not usage, and are left out of the bill."""
    return bool(re.search(_TOP_UP, normalize_words(text)))


def parse_category(text: str | None) -> BillCategory:
    return _first_match(_CATEGORIES, re.sub(_QUALIFIERS, "", normalize_words(text))) or "usage"


def parse_tier(name: str | None, is_batch: bool = False, speed: str | None = None) -> str | None:
    """Combine a report's `service_tier` with its `batch` or `speed` field."""
    if is_batch or (speed or "").lower() == "fast":
        return "batch" if is_batch else "fast"
    name = normalize_words(name).replace(" ", "_").removesuffix("_tier")
    return _TIER_ALIASES.get(name, name or None)


def parse_token_kind(text: str | None) -> str | None:
    """Parse any provider's name for a token type, such as `input_cached` or `Cache Write`."""
    return _first_match(_TOKEN_KINDS, normalize_words(text))


def find_fee_kind(words: str) -> str | None:
    return _first_match(_FEE_KINDS, words)


def find_tier(words: str) -> str | None:
    match = _TIER_WORD.search(words)
    return match[1] if match else None


def add_modality(kind: str | None, words: str) -> str | None:
    """Turn `input` into `input_audio`, and so on, if the words name a modality other than text."""
    match = MODALITY_WORD.search(words)
    if match and match[1] != "text" and kind in ("input", "cache_read", "output"):
        return f"{kind}_{match[1]}"
    return kind
