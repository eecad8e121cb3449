"""The VAT of a plain table: in a column of its own, or said in words to be inside the amounts."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache

from tokenbook.model.errors import InputError
from tokenbook.reconcile.currencies import one_currency
from tokenbook.reconcile.files.plain_columns import PlainColumns
from tokenbook.reconcile.hints import VatTreatment
from tokenbook.reconcile.tables.grid import Row
from tokenbook.reconcile.tables.table import Table

_PERCENT = r"\(?[\d.]{1,20} ?%\)?"
_TAX = rf"({_PERCENT} )?(\b(vat|tax(es)?|gst)(?![a-z])|부가(가치)?세|세금)( ?{_PERCENT})?"
_TAX_IS = rf"{_TAX}( is| are|[가는를은이을])?[ :]*"
_OUTSIDE = re.compile(
    rf"(?i)\b(excl?\w*\.?|ex\.?|before|without|pre|not incl\w*)( of)?[- ]{_TAX}"
    rf"|{_TAX_IS}(excl\w*|not incl\w*|별도|제외|[미불] ?포함|포함(되|하|되어 있)지|포함 ?(안|전))"
)
_INSIDE = re.compile(rf"(?i)\b(incl?\w*\.?|with|after)( of)? {_TAX}|{_TAX_IS}(incl\w*|포함)")


def without_vat_words(text: str) -> str:
    return _INSIDE.sub("", _OUTSIDE.sub("", text))


@lru_cache(maxsize=2**12)
def _said(text: str) -> frozenset[VatTreatment]:
    # "Not including VAT" has the words of the opposite in it.
    rest, denials = _OUTSIDE.subn("", text)
    found: dict[VatTreatment, object] = {"excluded": denials, "included": _INSIDE.search(rest)}
    return frozenset(vat for vat, is_said in found.items() if is_said)


def vat_inside(
    table: Table, columns: PlainColumns, rows: Sequence[Row], totals: Sequence[Row], has_tax: bool
) -> list[bool]:
    """Whether each row's amount holds VAT. A row's own words outrank those about the table."""
    if table.hints.vat:
        inside = [table.hints.vat == "included"] * len(rows)
    else:
        # Beside VAT that is listed apart, the words around the rows are about the total.
        around = [] if has_tax else [table.remarks, *(" ".join(row.cells) for row in totals)]
        usual = _said(table.header.at(columns.amount)) or _said("\n".join(around))
        worded = [*columns.items, *columns.memos]
        said = [_said(" ".join(map(row.at, worded))) or usual for row in rows]
        if any(len(words) > 1 for words in said):
            raise InputError(
                "It says both that its amounts include VAT and that they do not. "
                "Pass --vat included or --vat excluded."
            )
        inside = ["included" in words for words in said]
    if has_tax and any(inside):
        raise InputError(
            "It lists VAT apart, and its amounts are said to include VAT too. "
            "Pass --vat excluded if they do not, or remove the VAT rows or column."
        )
    return inside


def vat_column(
    table: Table, column: int | None, rows: Sequence[Row], totals: Sequence[Row], currency: str
) -> list[Decimal | None]:
    if column is None:
        return [None] * len(rows)
    if stated := table.currencies(rows, column):
        one_currency(stated | {currency}, None)
    taxes = table.numbers(rows, column, currency)
    for row, tax in zip(totals, table.numbers(totals, column, currency), strict=True):
        if tax and not any(taxes):
            raise table.error(row, "only this total has VAT. Give it a row of its own.", column)
    return taxes
