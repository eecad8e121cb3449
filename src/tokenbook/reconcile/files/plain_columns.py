"""Which column of a plain table is which."""

import re
from collections.abc import Callable, Collection

import msgspec

from tokenbook.model.errors import suggest
from tokenbook.reconcile.currencies import currency_spelled
from tokenbook.reconcile.files.dates import is_date
from tokenbook.reconcile.tables.table import Table, column_key

# fmt: off
BILLING_DATES = (
    "billingdate", "invoicedate", "issuedate", "청구일", "청구일자", "결제일", "결제일자",
    "작성일자", "발행일", "발행일자",
)
_PERIODS = (
    "period", "usageperiod", "serviceperiod", "billingperiod", "기간", "사용기간", "이용기간",
    "사용월",
)
_DATES = (
    "usagedate", "사용일", "사용일자", "이용일", "이용일자", "date", "day", "날짜", "일자", "일시",
    "startdate", "start", "from", "periodstart", "시작일", *_PERIODS, "datetime", "timestamp",
    "month", "월", "청구월", "transactiondate", "거래일", "거래일자", *BILLING_DATES, "time",
)
_END_DATES = ("enddate", "end", "to", "periodend", "종료일")
_ITEMS = (
    "type", "category", "구분", "item", "lineitem", "description", "service", "product", "model",
    "sku", "항목", "품목", "품명", "내역", "내용", "적요", "서비스", "상품", "상품명",
    "모델", "모델명", "itemname", "servicename", "productname", "modelname", "transactiontype",
    "details", "항목명", "품목명", "서비스명", "사용내역", "이용내역", "거래내역", "거래내용",
    "거래구분", "유형", "서비스설명",
)
_MEMOS = ("memo", "note", "notes", "remark", "remarks", "comment", "비고", "메모")
# The first group that a table has is read: amounts before tax, then amounts, then totals.
_AMOUNTS = (
    ("공급가액", "공급가", "netamount", "net", "subtotal", "소계"),
    ("amount", "cost", "charge", "charges", "spend", "금액", "비용", "요금", "사용금액", "이용금액",
     "사용료", "이용료", "사용요금", "이용요금"),
    ("total", "totalamount", "totalcost", "합계", "합계금액", "총액", "청구금액", "청구액",
     "결제금액"),
)
_VAT = ("vat", "tax", "vatamount", "taxamount", "부가세", "부가가치세", "세액", "부가세액")
_REDUCTIONS = ("discount", "discounts", "credit", "credits", "refund", "할인", "할인금액", "크레딧")
# fmt: on


class PlainColumns(msgspec.Struct, frozen=True):
    amount: int
    date: int | None
    end_date: int | None
    # The days of use, where the date may be that of billing.
    period: int | None
    items: list[int]
    memos: list[int]
    status: int | None
    vat: int | None
    currency: int | None
    project: int | None
    provider: int | None
    service: int | None


def _without_currency(key: str) -> str:
    return key[:-3] if currency_spelled(key[-3:]) else key


def is_plain_header(keys: Collection[str], amount_column: str | None) -> bool:
    amounts = {column_key(amount_column)} if amount_column else set()
    has_amounts = any(_without_currency(key) in amounts.union(*_AMOUNTS) for key in keys)
    return (has_amounts or bool(amounts & {*keys})) and any(k in _DATES + _ITEMS for k in keys)


def plain_columns(table: Table) -> PlainColumns:
    amount, vat = _amount_column(table), _vat_column(table)
    # Beside such a column, an amount may be before it or after it, or may be a quantity.
    if _without_currency(table.keys[amount]) in _AMOUNTS[-1]:
        doubt = vat
    else:
        doubts = _called(table, _REDUCTIONS + (_AMOUNTS[-1] if vat is None else ()))
        doubt = next(iter(doubts), None)
    if doubt is not None and not table.hints.amount_column:
        raise table.error(
            table.header,
            f"it has both {table.header.at(amount)!r} and {table.header.at(doubt)!r}. Name the "
            "column of amounts after discounts and before tax with --amount-column.",
        )
    date, period = table.column(*_DATES), table.column(*_PERIODS)
    code = table.column("currency", "currencycode", "통화", "화폐")
    memos = _called(table, _MEMOS)
    return PlainColumns(
        amount=amount,
        date=_holding(table, is_date) if date is None else date,
        end_date=table.column(*_END_DATES),
        period=None if period == date else period,
        items=_called(table, _ITEMS) or _called(table, ("name", "이름")) or memos,
        memos=memos,
        status=table.column("status", "상태", "결제상태"),
        vat=vat,
        currency=_holding(table, currency_spelled) if code is None else code,
        project=table.column("projectid", "project", "workspace", "프로젝트", "워크스페이스"),
        provider=table.column("provider", "vendor", "공급자", "업체"),
        service=table.column("service", "servicename", "서비스", "서비스명", "서비스설명"),
    )


def _called(table: Table, keys: Collection[str]) -> list[int]:
    return [index for index, key in enumerate(table.keys) if _without_currency(key) in keys]


def _holding(table: Table, is_such: Callable[[str], object]) -> int | None:
    """A column whose title is not known, by what most of its first cells are."""
    rows = table.rows[:20]
    for column in range(table.width):
        cells = [row.at(column) for row in rows if row.at(column)]
        if 2 * len(list(filter(is_such, cells))) > len(cells):
            return column
    return None


def _vat_column(table: Table) -> int | None:
    found = [
        index
        for index, (key, title) in enumerate(zip(table.keys, table.header.cells, strict=True))
        # `VAT 10%` holds amounts, and `VAT (%)` their rate.
        if _without_currency(key).rstrip("0123456789") in _VAT
        and not re.search(r"(?<![\d ]) *%|[a-z] %|rate", title.lower())
    ]
    if len(found) > 1:
        either = " or ".join(repr(table.header.at(index)) for index in found)
        raise table.error(table.header, f"the VAT may be {either}. Keep one.")
    return next(iter(found), None)


def _amount_column(table: Table) -> int:
    titles, chosen = table.header.cells, table.hints.amount_column
    if chosen:
        groups = [[i for i, title in enumerate(titles) if title.lower() == chosen.strip().lower()]]
    else:
        groups = [_called(table, group) for group in _AMOUNTS]
    found = next(filter(None, groups), [])
    if not found:
        raise table.error(table.header, f"no column is {chosen!r}. {suggest(chosen or '', titles)}")
    if len(found) > 1:
        either = " or ".join(repr(titles[index]) for index in found)
        raise table.error(
            table.header, f"the amounts may be {either}. Name one with --amount-column."
        )
    return found[0]
