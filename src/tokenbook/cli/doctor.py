"""`tokenbook doctor`"""

from typing import Annotated

import typer

from tokenbook.cli.options import TableOrJson
from tokenbook.cli.output import print_json
from tokenbook.config.home import default_home
from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.ledger.reader import ROLLUP_MISMATCH
from tokenbook.render import tables
from tokenbook.render.money import price_entry_template
from tokenbook.render.tables import TextColumn, printable
from tokenbook.services.context import open_context
from tokenbook.services.doctor import Cause, Findings, examine


def doctor(
    repair: Annotated[bool, typer.Option("--repair", help="Sum the totals again first.")] = False,
    form: TableOrJson = "table",
) -> None:
    """Say why calls are not priced and how to fix it, and check the ledger's integrity."""
    with open_context(default_home()) as books:
        if repair:
            books.store.repair()
        findings = examine(books)
    if form == "json":
        print_json(findings)
    else:
        _print_findings(findings)
    if findings.faults:
        raise typer.Exit(1)


def _print_findings(findings: Findings) -> None:
    if findings.unpriced:
        print(f"Models with no price. Put their rates in {default_home() / SETTINGS_FILE},")
        print("then run `tokenbook reprice --apply`:\n")
        for entry in findings.unpriced:
            print(price_entry_template(entry), end="\n\n")
    if findings.repriceable:
        print(
            f"{findings.repriceable:,} calls have a price now. Run `tokenbook reprice --apply`.\n"
        )
    _print_causes("Usage that is not final", findings.usage)
    _print_causes("Other costs that are not sure", findings.estimates)
    if not (findings.unpriced or findings.repriceable or findings.usage or findings.estimates):
        print("No call lacks a price or its usage.")
    for line in [*findings.notes, *(findings.faults or ["The ledger is sound."])]:
        print(line)
    if any(ROLLUP_MISMATCH in fault for fault in findings.faults):
        print("`tokenbook doctor --repair` sums the totals again.")


def _print_causes(title: str, causes: list[Cause]) -> None:
    if not causes:
        return
    print(f"{title}:\n")
    tables.print_table(
        [
            TextColumn("calls", [tables.format_count(cause.calls) for cause in causes]),
            TextColumn("provider", [printable(cause.provider) for cause in causes], numeric=False),
            TextColumn("api", [cause.api for cause in causes], numeric=False),
            TextColumn("status", [cause.status for cause in causes], numeric=False),
            TextColumn("cause", [printable(cause.note) for cause in causes], numeric=False),
        ]
    )
    print()
