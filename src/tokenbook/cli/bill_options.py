"""The options that give a bill by hand, and say what it cannot say for itself."""

import re
from datetime import date
from decimal import Decimal
from typing import Annotated

import typer

from tokenbook.model.errors import InputError
from tokenbook.reconcile import hints
from tokenbook.reconcile.currencies import parse_currency_code

Total = Annotated[
    str | None,
    typer.Option(metavar="AMOUNT", help="The invoice's total, for --since to --until."),
]
Currency = Annotated[
    str | None,
    typer.Option(metavar="CODE", help="The currency of the total or the file, such as KRW."),
]
Rate = Annotated[
    str | None,
    typer.Option(metavar="NUMBER", help="Units of that currency to one US dollar, such as 1400."),
]
Vat = Annotated[
    hints.VatTreatment | None, typer.Option(help="Whether the amounts have VAT in them.")
]
VatPercent = Annotated[
    str | None,
    typer.Option(metavar="NUMBER", help="The VAT included. [default: 10 for KRW and Upstage]"),
]
DateOrder = Annotated[
    hints.DateOrder | None, typer.Option(help="How to read a date such as 01/02/2027.")
]
DecimalMark = Annotated[
    hints.DecimalMark | None,
    typer.Option("--decimal", help="The decimal mark, for a number such as 1.234."),
]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The workbook's sheet to read.")]
AmountColumn = Annotated[
    str | None, typer.Option(metavar="TITLE", help="The plain table's column of amounts.")
]
WholePeriod = Annotated[
    bool,
    typer.Option(
        "--whole-period",
        help="The file covers all of --since to --until: days without a row cost nothing.",
    ),
]


def build_hints(
    since: date | None = None,
    until: date | None = None,
    *,
    currency: Currency = None,
    rate: Rate = None,
    vat: Vat = None,
    vat_percent: VatPercent = None,
    date_order: DateOrder = None,
    decimal: DecimalMark = None,
    sheet: Sheet = None,
    amount_column: AmountColumn = None,
    whole_period: WholePeriod = False,
) -> hints.BillHints:
    if vat_percent is not None and vat != "included":
        raise InputError("--vat-percent is the VAT inside the amounts. Pass --vat included too.")
    return hints.BillHints(
        since=since,
        until=until,
        whole_period=whole_period,
        currency=parse_currency_code(currency) if currency else None,
        rate=parse_rate(rate),
        vat=vat,
        vat_percent=parse_percent(vat_percent),
        date_order=date_order,
        decimal=decimal,
        sheet=sheet,
        amount_column=amount_column,
    )


def parse_rate(text: str | None) -> Decimal | None:
    if text is None:
        return None
    # A comma is taken only where it cannot be a decimal one.
    if re.fullmatch(r"\d{1,9}(\.\d+)?|[1-9]\d?,\d{3}\.\d+", text) and (
        rate := Decimal(text.replace(",", ""))
    ):
        return rate
    raise InputError(f"--rate {text} is not a rate. Write it like 1400 or 0.92, with no comma.")


def parse_percent(text: str | None) -> Decimal | None:
    if text is None:
        return None
    if not re.fullmatch(r"(0|[1-9]\d?(\.\d+)?)%?", text):
        raise InputError(f"--vat-percent {text} is not a percentage. Write 10 for 10%.")
    return Decimal(text.removesuffix("%"))
