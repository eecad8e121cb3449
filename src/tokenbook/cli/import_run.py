"""Runs `tokenbook import`, once its options are known. It does not need Typer."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from tokenbook.cli.billing_answers import print_billing_decisions, settle_billing
from tokenbook.cli.import_result import import_warnings, print_import_result
from tokenbook.cli.output import print_notes, progress_bar, warn_of_budgets
from tokenbook.config.home import default_home
from tokenbook.render.machine import print_json
from tokenbook.render.tables import printable
from tokenbook.services.context import open_context
from tokenbook.services.imports import ImportRequest, import_files, import_summary

_EXIT_INTERRUPTED = 130


class _ImportProgress:
    def __init__(self, update_bar: Callable[[int, int | None], None]) -> None:
        self._update_bar = update_bar

    def notify(self, message: str) -> None:
        print(printable(message), file=sys.stderr)

    def advance(self, done_bytes: int, total_bytes: int | None) -> None:
        self._update_bar(done_bytes, total_bytes)


def run_import(request: ImportRequest, as_json: bool = False) -> None:
    preview = request.preview
    with open_context(default_home()) as context:
        with progress_bar("Importing", True) as update_bar:
            counts = import_files(context, request, _ImportProgress(update_bar))
        print_notes(map(printable, import_warnings(counts)))
        # Standard output holds only the JSON.
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            print_billing_decisions(counts, preview)
            if counts.has_agent_calls and not (preview or counts.interrupted):
                settle_billing(context, counts, request.options.billing, for_good=request.agents)
        if not preview:
            warn_of_budgets(context)
    if as_json:
        print_json(import_summary(counts))
    else:
        print_import_result(counts, preview)
    sys.exit(_EXIT_INTERRUPTED if counts.interrupted else min(counts.rejected, 1))
