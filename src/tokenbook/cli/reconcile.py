"""`tokenbook reconcile`"""

import sys
from datetime import date, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import replace

from tokenbook.cli import bill_options as given
from tokenbook.cli.options import Since, TableOrJson, Until
from tokenbook.cli.output import print_json
from tokenbook.config.home import default_home
from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError, TokenbookError
from tokenbook.model.money import usd_text
from tokenbook.providers.bills import Bill, billing_zone
from tokenbook.reconcile.hints import BillHints
from tokenbook.render.tables import terminal_width
from tokenbook.reports.queries import parse_days
from tokenbook.services.context import AppContext, open_context

# The comparison and the readers of bills are imported where they are used: every command loads
# this module, and only this one needs them.
if TYPE_CHECKING:
    from tokenbook.reconcile.account import AccountOutcome

FAILED, BEYOND_TOLERANCE = 1, 3

Provider = Annotated[
    str | None,
    typer.Argument(metavar="[PROVIDER]", help="With none, every provider's ledger and bill."),
]
Files = Annotated[
    list[Path] | None,
    typer.Option("--file", metavar="PATH", help="A console's export, or a table. Repeatable."),
]
AccountName = Annotated[
    str | None, typer.Option("--account", metavar="NAME", help="An account from the settings.")
]
NoFetch = Annotated[bool, typer.Option("--no-fetch", help="Use the stored bills as they are.")]
Check = Annotated[
    bool, typer.Option("--check", help="Exit with 3 if the gap is beyond the tolerance.")
]


def reconcile(
    provider: Provider = None,
    since: Since = None,
    until: Until = None,
    account_name: AccountName = None,
    no_fetch: NoFetch = False,
    check: Check = False,
    form: TableOrJson = "table",
    files: Files = None,
    total: given.Total = None,
    currency: given.Currency = None,
    rate: given.Rate = None,
    vat: given.Vat = None,
    vat_percent: given.VatPercent = None,
    date_order: given.DateOrder = None,
    decimal: given.DecimalMark = None,
    sheet: given.Sheet = None,
    amount_column: given.AmountColumn = None,
    whole_period: given.WholePeriod = False,
) -> None:
    """Compare the ledger with the provider's bill, and say where the gap comes from."""
    from tokenbook.reconcile.account import find_account

    hints = given.build_hints(
        currency=currency,
        rate=rate,
        vat=vat,
        vat_percent=vat_percent,
        date_order=date_order,
        decimal=decimal,
        sheet=sheet,
        amount_column=amount_column,
        whole_period=whole_period,
    )
    is_given = bool(files) or total is not None
    if files and total is not None:
        raise InputError("Give the bill as --file or as --total, not both.")
    if hints != BillHints() and not is_given:
        raise InputError("Options such as --currency and --vat describe a --file or a --total.")
    if provider is None and (is_given or account_name):
        raise InputError("Name the provider, as in `tokenbook reconcile openai`.")
    with open_context(default_home()) as books:
        if provider is None:
            days = _days(since, until, books.prices.settings.zone)
            outcomes = _everywhere(books, *days, not no_fetch, form)
        else:
            account = find_account(books.prices.settings, provider, account_name)
            first, last = _days(since, until, billing_zone(account.provider.name))
            others = books.prices.settings.other_accounts_projects(account)
            hints = replace(hints, since=first, until=last, other_projects=others)
            bills = _given_bills(account, files or [], total, hints)
            outcomes = [_one(books, account, hints, bills, not no_fetch, form)]
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    for failure in failures:
        print(f"tokenbook: {failure}", file=sys.stderr)
    if failures:
        raise typer.Exit(FAILED)
    if check:
        _check(outcomes)


def _days(since: str | None, until: str | None, zone: tzinfo) -> tuple[date | None, date | None]:
    return (
        parse_days(since, zone)[0] if since else None,
        parse_days(until, zone)[1] if until else None,
    )


def _given_bills(
    account: Account, files: list[Path], total: str | None, hints: BillHints
) -> list[Bill]:
    from tokenbook.reconcile.files.read import bill_from_total, read_bill_file

    if total is not None:
        return [bill_from_total(account, total, hints)]
    bills = [bill for path in files for bill in read_bill_file(path, account, hints)]
    for place, bill in enumerate(bills):
        for other in bills[:place]:
            if bill.overlaps(other) and other.holds == bill.holds:
                raise InputError(
                    f"{other.source} and {bill.source} have {bill.holds} for some of the same "
                    "days, so one would replace the other. Give one, or join them in one file."
                )
    return bills


def _one(
    books: AppContext, account: Account, hints: BillHints, bills: list[Bill], fetch: bool, form: str
) -> "AccountOutcome":
    from tokenbook.reconcile.account import days_to_compare
    from tokenbook.render.reconciliation import reconciliation_text
    from tokenbook.services.reconcile import reconcile_account

    days = days_to_compare(account.provider.name, hints.since, hints.until, bills)
    outcome = reconcile_account(books, account, days, bills, fetch)
    found = outcome.reconciliation
    if outcome.failure:
        raise TokenbookError(
            outcome.failure + (" --no-fetch uses the stored bill." if found.sources else "")
        )
    if not found.sources:
        lack = f"No bill has the costs of {account.path_name} from {days[0]} to {days[1]}."
        fix = outcome.no_source or "Give a --file of costs for those days, or a --total."
        raise TokenbookError(" ".join([lack, *found.notes, fix]))
    if form == "json":
        print_json(found.to_json())
    else:
        print(reconciliation_text(found, terminal_width()))
    return outcome


def _everywhere(
    books: AppContext, since: date | None, until: date | None, fetch: bool, form: str
) -> list["AccountOutcome"]:
    from tokenbook.render.reconciliation import all_accounts_text
    from tokenbook.services.reconcile import reconcile_everywhere

    outcomes = reconcile_everywhere(books, since, until, fetch)
    if form == "json":
        print_json(_everywhere_json(outcomes))
    elif outcomes:
        print(all_accounts_text(outcomes, terminal_width()))
    else:
        print(
            "There are no billed calls and no bills in that period. --since names an earlier one."
        )
    return outcomes


def _everywhere_json(outcomes: list["AccountOutcome"]) -> dict[str, Any]:
    results = [outcome.reconciliation for outcome in outcomes]
    billed = [found for found in results if found.sources]
    uncovered = sum(found.uncovered_nanos for found in results)
    return {
        "ledger_usd": usd_text(sum(found.ledger_nanos for found in results) + uncovered),
        "uncovered_usd": usd_text(uncovered),
        "billed_usd": usd_text(sum(found.billed_nanos for found in billed)) if billed else None,
        "gap_usd": usd_text(sum(found.gap_nanos for found in billed)) if billed else None,
        "providers": [
            outcome.reconciliation.to_json()
            | {"error": outcome.failure, "no_source": outcome.no_source}
            for outcome in outcomes
        ],
    }


def _check(outcomes: list["AccountOutcome"]) -> None:
    from tokenbook.render.reconciliation import failed_check_text

    failed = [
        outcome.reconciliation
        for outcome in outcomes
        if not outcome.reconciliation.is_within_tolerance
    ]
    for found in failed:
        print(f"tokenbook: {failed_check_text(found)}", file=sys.stderr)
    if failed:
        raise typer.Exit(BEYOND_TOLERANCE)
