"""`tokenbook statement`"""

import re
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import typer

from tokenbook.cli.bill_options import Rate, parse_percent, parse_rate
from tokenbook.cli.options import open_query
from tokenbook.cli.output import output_file, print_csv
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError
from tokenbook.reconcile.currencies import USD, parse_currency_code, units_per_usd
from tokenbook.render.tables import terminal_width
from tokenbook.reports.queries import parse_days

if TYPE_CHECKING:
    from tokenbook.reconcile.statement import Statement

Form = Literal["table", "csv", "xlsx"]
_FORMS: dict[str, Form] = {".csv": "csv", ".xlsx": "xlsx"}


def statement(
    month: Annotated[str, typer.Argument(metavar="MONTH", help="Such as 2026-12.")],
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELDS", help="feature, user or tag:NAME. [default: feature]"),
    ] = None,
    provider: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this provider. Repeatable.")
    ] = None,
    currency: Annotated[
        str, typer.Option(metavar="CODE", help="The statement's currency, such as KRW.")
    ] = USD,
    rate: Rate = None,
    vat_percent: Annotated[
        str | None, typer.Option(metavar="NUMBER", help="Add this VAT where a bill states none.")
    ] = None,
    zone: Annotated[
        str | None, typer.Option("--tz", metavar="ZONE", help="The zone of your own month.")
    ] = None,
    form: Annotated[
        Form | None, typer.Option("--format", help="[default: by the file's name, else table]")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
    ] = None,
) -> None:
    """Share out a month's invoices by feature, user or tag."""
    from tokenbook.reconcile.statement import StatementCurrency, StatementOptions, build_statement

    form = form or _FORMS.get(output.suffix.lower() if output else "", "table")
    if form == "xlsx" and not output:
        raise InputError("A workbook needs a file. Pass --output statement.xlsx.")
    if not re.fullmatch(r"2\d{3}[-/.](0?[1-9]|1[0-2])", month):
        raise InputError(f"{month!r} is not a month. Write it like 2026-12.")
    currency, per_usd = parse_currency_code(currency), parse_rate(rate)
    units_per_usd(currency, per_usd)
    with open_query(by or ["feature"], zone=zone) as (books, query):
        if not query.by or set(query.by) & set(PERIOD_DIMENSIONS):
            raise InputError(
                "A statement is for the whole month. Use --by feature, user or tag:NAME."
            )
        first, last = parse_days(month, query.zone)
        terms = StatementOptions(
            first=first,
            last=last,
            by=query.by,
            zone=query.zone,
            currency=StatementCurrency(currency, per_usd or Decimal(1)),
            vat_percent=parse_percent(vat_percent),
            providers=tuple(name.lower() for name in provider or ()),
        )
        found = build_statement(books.store, terms)
        present = {section.provider for section in found.sections}
        if absent := [name for name in terms.providers if name not in present]:
            raise InputError(f"There are no billed calls and no bill of {absent[0]!r} in {month}.")
        if not present:
            raise InputError(f"There are no billed calls and no bills in {month}.")
        with output_file(output, books.home) as file:
            _write(found, form, file)


def _write(found: "Statement", form: Form, file: TextIO) -> None:
    from tokenbook.render import statement

    if form == "xlsx":
        file.buffer.write(statement.workbook(found))
    elif form == "csv":
        file.write("\ufeff")  # Without it, Excel takes the text for the system's old encoding.
        print_csv(*statement.detail_sheet(found), file)
    else:
        room = terminal_width() if file.isatty() else None
        print(statement.statement_text(found, room), file=file)
