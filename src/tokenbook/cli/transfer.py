"""`tokenbook import` and `export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tokenbook.cli.options import Since, TableOrJson, Until, Where, Zone
from tokenbook.cli.output import output_file, print_notes
from tokenbook.config.home import default_home
from tokenbook.model.errors import InputError
from tokenbook.services.context import open_query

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
    from tokenbook.cli.import_run import run_import
    from tokenbook.importers.options import ImportOptions
    from tokenbook.services.imports import ImportRequest

    if not (paths or agents):
        raise InputError("Name the files or folders to import, or pass --agents.")
    options = ImportOptions(billed, provider, model, batch, pages, tuple(column or ()), zone)
    request = ImportRequest(
        paths or [], options, agents, again, replace, preview, replace_import or (), keep_earlier
    )
    run_import(request, output_format == "json")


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
