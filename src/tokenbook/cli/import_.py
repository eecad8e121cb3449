"""`tokenbook import`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tokenbook.cli.tables import printable
from tokenbook.core.home import default_home
from tokenbook.operations.books import open_books


def import_files(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="JSON Lines files (.gz too), folders, or - for stdin."
        ),
    ],
) -> None:
    """Add recorded exchanges to the ledger. Importing a file again adds nothing."""
    from tokenbook.capture.importers.exchange import ExchangeMeter
    from tokenbook.capture.importers.files import FileImporter

    with open_books(default_home()) as books:
        importer = FileImporter(books.store, ExchangeMeter(books.prices), print_rejection)
        for path in paths:
            importer.import_path(path)
    outcome = importer.outcome
    free = f", {outcome.free:,} never billed" if outcome.free else ""
    print(
        f"{outcome.added:,} added, {outcome.updated:,} updated, {outcome.duplicate:,} duplicate"
        f"{free}, {outcome.rejected:,} rejected."
    )
    if outcome.rejected:
        raise typer.Exit(1)


def print_rejection(message: str) -> None:
    print(printable(message), file=sys.stderr)
