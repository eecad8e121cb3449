"""`tokenbook import` and `export`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from tokenbook.cli.agent_billing import print_billing_decisions, settle_billing
from tokenbook.cli.import_result import import_warnings, print_import_result
from tokenbook.cli.options import Since, TableOrJson, Until, Where, Zone
from tokenbook.cli.output import output_file, print_notes, progress_bar, warn_of_budgets
from tokenbook.config.home import default_home
from tokenbook.model.errors import InputError
from tokenbook.render.machine import print_json
from tokenbook.render.tables import printable
from tokenbook.services.context import open_context, open_query

_EXIT_INTERRUPTED = 130
_PATHS_HELP = "Files (compressed or not), folders, or - for standard input."
_AGENTS_HELP = "Find and import the logs of Claude Code, Codex CLI and Gemini CLI."
_BILLED_HELP = (
    "Whether agents' calls are spend, where their logs cannot tell. With --agents, this is kept."
)
_AGAIN_HELP = "Read every file from its start, not only what is new."
_PREVIEW_HELP = "Show what the import would do, and store nothing."
_REPLACE_HELP = "These files are corrected: undo the earlier import from each path."
_REPLACE_IMPORT_HELP = "These files correct this import: undo it. Repeatable."
_KEEP_HELP = "These files have other calls than an earlier import that they resemble: count both."
_PROVIDER_HELP = "For responses without a request: their provider."
_MODEL_HELP = "For responses without a request: their model, if they name none."
_BATCH_HELP = "For responses without a request: price them as batch results."
_PAGES_HELP = "For responses without a request: the number of pages in each."
_COLUMN_HELP = "For your own log: the column that holds a field, as in time=when. Repeatable."
_ZONE_HELP = "For your own log: the zone of times that have none."
_FORMAT_HELP = "`import` can restore jsonl. [default: csv for a .csv file, otherwise jsonl]"
_OUTPUT_HELP = "Write to this file instead of standard output. A .gz file is compressed."

_Format = Literal["jsonl", "csv", "focus"]
_Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)]


class _ImportProgress:
    def __init__(self, update_bar: Callable[[int, int | None], None]) -> None:
        self._update_bar = update_bar

    def notify(self, message: str) -> None:
        print(printable(message), file=sys.stderr)

    def advance(self, done_bytes: int, total_bytes: int | None) -> None:
        self._update_bar(done_bytes, total_bytes)


def import_(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="PATH...", help=_PATHS_HELP)] = None,
    agents: Annotated[bool, typer.Option("--agents", help=_AGENTS_HELP)] = False,
    billed: Annotated[
        bool | None, typer.Option("--billed/--subscription", help=_BILLED_HELP)
    ] = None,
    again: Annotated[bool, typer.Option("--again", help=_AGAIN_HELP)] = False,
    preview: Annotated[bool, typer.Option("--preview", help=_PREVIEW_HELP)] = False,
    replace: Annotated[bool, typer.Option("--replace", help=_REPLACE_HELP)] = False,
    replace_import: Annotated[
        list[str] | None, typer.Option(metavar="ID", help=_REPLACE_IMPORT_HELP)
    ] = None,
    keep_earlier: Annotated[bool, typer.Option("--keep-earlier", help=_KEEP_HELP)] = False,
    provider: Annotated[str | None, typer.Option(metavar="NAME", help=_PROVIDER_HELP)] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help=_MODEL_HELP)] = None,
    batch: Annotated[bool, typer.Option("--batch", help=_BATCH_HELP)] = False,
    pages: Annotated[int | None, typer.Option(metavar="N", help=_PAGES_HELP)] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=TITLE", help=_COLUMN_HELP)
    ] = None,
    zone: Annotated[str | None, typer.Option("--tz", metavar="ZONE", help=_ZONE_HELP)] = None,
    output_format: TableOrJson = "table",
) -> None:
    """Import traffic, batch results, agent logs, other trackers' exports or your own log."""
    from tokenbook.importers.options import ImportOptions
    from tokenbook.services.imports import ImportRequest, import_files, import_summary

    if not (paths or agents):
        raise InputError("Name the files or folders to import, or pass --agents.")
    options = ImportOptions(billed, provider, model, batch, pages, tuple(column or ()), zone)
    with open_context(default_home()) as context:
        with progress_bar("Importing", True) as update_bar:
            request = ImportRequest(
                paths or [],
                options,
                agents,
                again,
                replace,
                preview,
                replace_import or (),
                keep_earlier,
            )
            counts = import_files(context, request, _ImportProgress(update_bar))
        print_notes(map(printable, import_warnings(counts)))
        # Standard output holds only the JSON.
        with redirect_stdout(sys.stderr if output_format == "json" else sys.stdout):
            print_billing_decisions(counts, preview)
            if counts.has_agent_calls and not (preview or counts.interrupted):
                settle_billing(context, counts, options.billing, for_good=agents)
        if not preview:
            warn_of_budgets(context)
    if output_format == "json":
        print_json(import_summary(counts))
    else:
        print_import_result(counts, preview)
    raise typer.Exit(_EXIT_INTERRUPTED if counts.interrupted else bool(counts.rejected))


def export(
    since: Since = None,
    until: Until = None,
    where: Where = None,
    zone: Zone = None,
    output_format: Annotated[_Format | None, typer.Option("--format", help=_FORMAT_HELP)] = None,
    output: _Output = None,
) -> None:
    """Export calls as JSON Lines, CSV or FOCUS, oldest first."""
    from tokenbook.services.transfer import export_calls

    is_csv_file = output and output.name.lower().endswith((".csv", ".csv.gz"))
    output_format = output_format or ("csv" if is_csv_file else "jsonl")
    with (
        open_query(default_home(), None, where, since, until, zone) as (context, query),
        output_file(output, context.home) as file,
    ):
        notes = export_calls(context, query, output_format, file)
    print_notes(notes)
