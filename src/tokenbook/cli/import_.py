"""`tokenbook import`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenbook.cli.import_progress import Terminal
from tokenbook.config.home import default_home
from tokenbook.model.errors import InputError
from tokenbook.services.context import open_context

if TYPE_CHECKING:
    from tokenbook.importers.batch import ImportOutcome

_INTERRUPTED = 130
_PATHS_HELP = "Files, compressed or not; folders; or - for standard input."
_AGENTS_HELP = "Find the logs of Claude Code, Codex CLI and Gemini CLI."
_BILLED_HELP = "Count agent logs as spend, earlier imports of them too. This cannot be undone."
_AGAIN_HELP = "Read every file from its start, not only what is new."


def import_files(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="PATH...", help=_PATHS_HELP)] = None,
    agents: Annotated[bool, typer.Option("--agents", help=_AGENTS_HELP)] = False,
    billed: Annotated[bool, typer.Option("--billed", help=_BILLED_HELP)] = False,
    again: Annotated[bool, typer.Option("--again", help=_AGAIN_HELP)] = False,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="For bare replies: whose they are.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="For bare replies that name no model.")
    ] = None,
    batch: Annotated[
        bool, typer.Option("--batch", help="For bare replies: they are a batch's results.")
    ] = False,
    pages: Annotated[
        int | None, typer.Option(metavar="N", help="For bare replies: the pages that each is for.")
    ] = None,
) -> None:
    """Add exchanges, replies, batch results, exports and agent logs. Nothing is added twice."""
    from tokenbook.importers.agents.log import log_folders
    from tokenbook.importers.bookmark import ImportOptions
    from tokenbook.importers.files import FileImporter

    if not (paths or agents):
        raise InputError("Name the files or folders to import, or pass --agents.")
    agent_folders = log_folders() if agents else []
    options = ImportOptions(billed, provider, model, batch, pages)
    with open_context(default_home()) as books, Terminal() as terminal:
        importer = FileImporter(books.home, books.store, books.prices, options, terminal)
        status = 0
        try:
            importer.import_paths(paths or [], agent_folders, again)
        except KeyboardInterrupt:
            terminal.tell(
                "Interrupted. What is counted below is stored; import again for the rest."
            )
            status = _INTERRUPTED
    _print_outcome(importer.outcome, billed)
    raise typer.Exit(status or bool(importer.outcome.rejected))


def _print_outcome(outcome: "ImportOutcome", billed: bool) -> None:
    if outcome.passed_over.count:
        Terminal().tell(f"Files with no usage, passed over: {outcome.passed_over}")
    if outcome.unread.count:
        Terminal().tell(
            f"Files that count tokens but gave no call: {outcome.unread}. Their usage is not in "
            "the ledger. If an agent has changed its log, upgrade tokenbook and pass --again."
        )
    if outcome.read_before:
        print(
            f"Of the duplicates, {outcome.read_before:,} were read by an earlier import and "
            "skipped. --again reads them too.",
            file=sys.stderr,
        )
    if outcome.pruned:
        print("Some of the duplicates were pruned or erased. They stay in the totals as they were.")
    if outcome.has_agent_calls and billed:
        print("The agent logs count as billed: their calls are spend.")
        if outcome.some_lack_ids:
            print("Some have no reply id: if the proxy saw those too, they now count twice.")
    elif outcome.has_agent_calls:
        print(
            "The agent logs count as subscription use, apart from spend; --billed says otherwise.\n"
            "`tokenbook report --where billing=subscription --by model` shows their worth."
        )
        if outcome.some_stay_billed:
            print("Some of their calls stay spend: those were seen live, or imported as billed.")
    free = f", {outcome.free:,} never billed" if outcome.free else ""
    print(
        f"{outcome.added:,} added, {outcome.updated:,} updated, {outcome.duplicate:,} duplicate"
        f"{free}, {outcome.rejected:,} rejected."
    )
