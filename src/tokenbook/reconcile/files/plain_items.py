"""What the words of a plain table's row say that its amount is for."""

import re
from functools import lru_cache

from tokenbook.model.errors import InputError
from tokenbook.providers.registry import PROVIDERS, Provider
from tokenbook.reconcile.files.plain_columns import PlainColumns
from tokenbook.reconcile.files.plain_vat import without_vat_words
from tokenbook.reconcile.providers.items import (
    Meaning,
    anthropic_model,
    category_of,
    is_top_up,
    token_kind,
)
from tokenbook.reconcile.tables.grid import Row

_PAYMENT = re.compile(
    r"(?i)\b(payments?|balance|deposit|amount paid|paid (by|with|via|on))\b(?! sheet)"
    r"|\b(brought|carried) (forward|over)|입금|잔액|납부|이월|(카드|자동) ?결제|^결제( ?완료)?$"
)
# A kind of document, and no tax.
_TAX_INVOICE = re.compile(r"(?i)tax invoice|세금 ?계산서")
# They sell no models but their own, so another maker's model shows a mistaken file.
_MAKERS = ("openai", "anthropic", "gemini", "upstage")


def item_of(row: Row, columns: PlainColumns) -> str:
    """Below the rows, a label such as VAT often stands where the date would."""
    words = " ".join(dict.fromkeys(filter(None, map(row.at, columns.items))))
    return words or (row.at(columns.date) if is_label(row.at(columns.date)) else "")


def is_label(text: str) -> bool:
    return role_of(text) != "usage"


def _subject(item: str) -> str:
    return _TAX_INVOICE.sub("", without_vat_words(item))


@lru_cache(maxsize=2**12)
def role_of(item: str) -> str:
    if is_top_up(item) or _PAYMENT.search(item):
        return "top-up"
    category = category_of(_subject(item))
    return "usage" if category == "other" else category


def meaning_of(item: str, seller: str, own: Provider) -> Meaning:
    item = _subject(item)
    if (category := category_of(item)) != "usage":
        return Meaning(category)
    names = [anthropic_model(item) or "", *re.findall(r"[\w.:-]+", item.lower())]
    if model := next(filter(own.makes, names), None):
        return Meaning(category, model.rstrip(".:-"), token_kind(item))
    for maker in _MAKERS if own.name in _MAKERS else ():
        if seller.lower() == maker != own.name or any(map(PROVIDERS[maker].makes, names)):
            raise InputError(
                f"{item!r} is billed by {maker}, and the file was given for {own.name}. "
                "Keep to one provider in a file."
            )
    return Meaning(category)
