"""`tokenbook demo`"""

import tempfile
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from tokenbook.cli.first_call import command
from tokenbook.cli.import_progress import Terminal
from tokenbook.cli.report import print_report
from tokenbook.cli.show import print_call
from tokenbook.core.errors import InputError
from tokenbook.core.home import default_home
from tokenbook.operations.books import Books, open_books
from tokenbook.reports.arguments import parse_query
from tokenbook.reports.report import build_report


def demo(
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the ledger in this new folder.")
    ] = None,
) -> None:
    """Show reports on made-up calls. Needs no key or network, and leaves your ledger alone."""
    from tokenbook.capture.importers.bookmark import Options
    from tokenbook.capture.importers.files import FileImporter
    from tokenbook.operations.demo_traffic import DAYS, demo_exchanges

    if keep and (keep.exists() or keep.resolve() == default_home().resolve()):
        raise InputError(f"{keep} exists, or is your own ledger's place. Name a new folder.")
    folder = nullcontext(keep) if keep else tempfile.TemporaryDirectory(prefix="tokenbook-demo-")
    with folder as home, open_books(Path(home)) as books:
        importer = FileImporter(books.home, books.store, books.prices, Options(), Terminal())
        importer.import_lines(demo_exchanges(datetime.now(UTC)), "demo")
        print(f"{importer.outcome.added:,} made-up calls to four providers over {DAYS} days.")
        _tour(books)
    if keep:
        print(f"\nSet TOKENBOOK_HOME={keep} to run any command on these calls.")
    else:
        print(
            f"\nTo explore these calls, add --keep FOLDER. For your own, run `{command()} serve`."
        )


def _tour(books: Books) -> None:
    store, settings = books.store, books.prices.settings
    for by in ("provider,model", "feature", "day"):
        print(f"\n$ tokenbook report --by {by}\n")
        print_report(build_report(store, parse_query(settings.zone, [by]), books.prices.catalog))
    cached_review = parse_query(settings.zone, where=["provider=anthropic", "usage_status=final"])
    call = next(store.calls(cached_review, newest=1))
    print(f"\n$ tokenbook show {call.id}\n")
    print_call(call, settings.zone)
