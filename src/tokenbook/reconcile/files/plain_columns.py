"""Which column of a plain table is which."""

import re
from collections.abc import Collection

import msgspec

from tokenbook.core.errors import suggest
from tokenbook.reconcile.currencies import currency_spelled
from tokenbook.reconcile.files.table import Table, column_key

# fmt: off
_DATES = (
    "usagedate", "사용일", "사용일자", "이용일", "이용일자", "date", "day", "날짜", "일자", "일시",
    "startdate", "start", "from", "시작일", "period", "billingperiod", "기간", "사용기간",
    "이용기간", "datetime", "timestamp", "month", "월", "사용월", "청구월", "billingdate",
    "invoicedate", "transactiondate", "거래일", "거래일자", "청구일", "결제일", "time",
)
_END_DATES = ("enddate", "end", "to", "종료일")
_ITEMS = (
    "type", "category", "구분", "item", "lineitem", "description", "service", "product", "model",
    "sku", "항목", "품목", "품명", "내역", "내용", "적요", "서비스", "상품", "상품명",
    "모델", "모델명",
)
# The first group that a table has is read: amounts before tax, then amounts, then totals.
_AMOUNTS = (
    ("공급가액", "공급가", "netamount", "net", "subtotal"),
    ("amount", "cost", "charge", "charges", "spend", "금액", "비용", "요금", "사용금액", "이용금액",
     "사용료", "이용료", "사용요금", "이용요금"),
    ("total", "totalamount", "totalcost", "합계", "합계금액", "총액", "청구금액", "청구액",
     "결제금액"),
)
_VAT = ("vat", "tax", "vatamount", "taxamount", "부가세", "부가가치세", "세액")
_REDUCTIONS = ("discount", "discounts", "credit", "credits", "refund", "할인", "할인금액", "크레딧")
# fmt: on


class PlainColumns(msgspec.Struct, frozen=True):
    amount: int
    date: int | None
    end_date: int | None
    items: list[int]
    vat: int | None
    currency: int | None
    project: int | None
    provider: int | None


def _without_currency(key: str) -> str:
    return key[:-3] if currency_spelled(key[-3:]) else key


def is_plain_header(keys: Collection[str], amount_column: str | None) -> bool:
    amounts = {column_key(amount_column)} if amount_column else set()
    has_amounts = any(_without_currency(key) in amounts.union(*_AMOUNTS) for key in keys)
    return (has_amounts or bool(amounts & {*keys})) and any(k in _DATES + _ITEMS for k in keys)


def plain_columns(table: Table) -> PlainColumns:
    amount, vat = _amount_column(table), table.column(*_VAT)
    if re.search(r"(?<![\d ]) *%|[a-z] %|rate", table.header.at(vat).lower()):
        vat = None  # It holds the rate.
    # Beside such a column, an amount may be before it or after it, or may be a quantity.
    if _without_currency(table.keys[amount]) in _AMOUNTS[-1]:
        doubt = vat
    else:
        doubt = table.column(*_REDUCTIONS, *(_AMOUNTS[-1] if vat is None else ()))
    if doubt is not None and not table.hints.amount_column:
        raise table.error(
            table.header,
            f"it has both {table.header.at(amount)!r} and {table.header.at(doubt)!r}. Name the "
            "column of amounts after discounts and before tax with --amount-column.",
        )
    return PlainColumns(
        amount=amount,
        date=table.column(*_DATES),
        end_date=table.column(*_END_DATES),
        items=[index for index, key in enumerate(table.keys) if key in _ITEMS],
        vat=vat,
        currency=table.column("currency", "currencycode", "통화", "화폐"),
        project=table.column("projectid", "project", "workspace", "프로젝트", "워크스페이스"),
        provider=table.column("provider", "vendor", "공급자", "업체"),
    )


def _amount_column(table: Table) -> int:
    titles, chosen = table.header.cells, table.hints.amount_column
    if chosen:
        groups = [[i for i, title in enumerate(titles) if title.lower() == chosen.strip().lower()]]
    else:
        keys = [_without_currency(key) for key in table.keys]
        groups = [[i for i, key in enumerate(keys) if key in group] for group in _AMOUNTS]
    found = next(filter(None, groups), [])
    if not found:
        raise table.error(table.header, f"no column is {chosen!r}. {suggest(chosen or '', titles)}")
    if len(found) > 1:
        either = " or ".join(repr(titles[index]) for index in found)
        raise table.error(
            table.header, f"the amounts may be {either}. Name one with --amount-column."
        )
    return found[0]
