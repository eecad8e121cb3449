"""Output that several commands share: setup help, columns, progress bars and output files."""

import gzip
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from tokenbook.config.home import DEFAULT_PROXY_URL
from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.ledger.journal import JOURNAL_FOLDER
from tokenbook.ledger.location import LEDGER_FILE, LOCATION_FILE
from tokenbook.model.errors import InputError, count_text
from tokenbook.providers.registry import setup_lines
from tokenbook.render.tables import TextColumn, certainty_sign, format_usd_amounts, printable
from tokenbook.services.context import AppContext

if TYPE_CHECKING:
    from tokenbook.reconcile.statement.notices import ClosedMonthNotice

_PROTECTED_FILES = (LEDGER_FILE, LOCATION_FILE, SETTINGS_FILE)


def program_name() -> str:
    """Return how to run tokenbook from here. In a source checkout, it is not on the PATH."""
    program = Path(sys.argv[0])
    is_off_path = program.stem == "tokenbook" and not shutil.which("tokenbook") and os.name != "nt"
    return os.path.relpath(program) if is_off_path else "tokenbook"


def base_url_lines(proxy_url: str) -> str:
    return "\n".join(f"  {sdk:<11}{line}" for sdk, line in setup_lines(proxy_url).items())


def total_text(calls: int, cost_usd: Decimal | None, not_priced: int) -> str:
    return f"{count_text(calls)} ({format_usd_amounts([cost_usd])[0]}; {not_priced:,} not priced)"


def warn_of_budgets(context: AppContext, tell: Callable[[list[str]], None] | None = None) -> None:
    """After a change of spend, name the budgets that are near their limits and send due alerts."""
    from tokenbook.services.budget_check import run_budget_check
    from tokenbook.services.status import budget_notes

    warnings = budget_notes(context.store, context.settings)
    (tell or print_notes)(warnings)
    if warnings or context.settings.has_channels:  # No `serve` may be there to raise alerts.
        run_budget_check(context.home, known=warnings)


def text_column(
    title: str, values: Iterable[object], expendable: int = 0, shrinks: bool = True
) -> TextColumn:
    """Build a left-aligned column of escaped text, in which None is an empty cell."""
    cells = [printable(value or "") for value in values]
    return TextColumn(title, cells, numeric=False, expendable=expendable, shrinks=shrinks)


def costs_with_certainty(costs: Sequence[tuple[Decimal | None, str | None]]) -> list[str]:
    """Format pairs of an amount and its cost status, with + or ~ after an uncertain amount."""
    amounts = format_usd_amounts([amount for amount, _ in costs])
    signs = (certainty_sign(status == "partial", status == "estimated") for _, status in costs)
    return [amount + sign for amount, sign in zip(amounts, signs, strict=True)]


def print_no_calls(context: AppContext) -> None:
    """Say that nothing matches or, if the ledger is empty, how to record a first call."""
    if not context.is_ledger_empty():
        print("No call matches. Leave out --since, --until or --where to see more.")
        return
    print(
        f"The ledger in {context.home} is empty.\n\n"
        "To record a first call, start your program with `tokenbook run -- COMMAND`, or put\n"
        "`import tokenbook; tokenbook.track()` in it.\n"
        "Or run `tokenbook serve`, and give your program one of these base URLs:\n\n"
        f"{base_url_lines(DEFAULT_PROXY_URL)}\n\n"
        "You keep using your own API key. `tokenbook demo` shows reports on sample data."
    )


def print_notes(notes: Iterable[str]) -> None:
    """Print to standard error, so that standard output holds only data."""
    for note in notes:
        print(note, file=sys.stderr)


def warn_of_closed_months(notices: Iterable["ClosedMonthNotice"]) -> None:
    print_notes(notice.message for notice in notices)


@contextmanager
def progress_bar(title: str, in_bytes: bool = False) -> Iterator[Callable[[int, int | None], None]]:
    """Show a bar if standard error is a terminal. Yield a function that takes (done, total)."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = [*Progress.get_default_columns(), *([DownloadColumn()] if in_bytes else [])]
    bar = Progress(*columns, console=Console(stderr=True, soft_wrap=True), transient=True)
    task = bar.add_task(title, total=None)

    def update(done: int, total: int | None) -> None:
        bar.start()  # It starts a thread, and an import forks its workers before that.
        bar.update(task, completed=done, total=total)

    try:
        yield update
    finally:
        bar.stop()


@contextmanager
def output_file(path: Path | None, home: Path) -> Iterator[TextIO]:
    """Open standard output, or a file that is replaced only once it is completely written."""
    if path is None or path == Path("-"):
        yield sys.stdout
        return
    try:
        with _replace_atomically(path, home) as draft, _open(draft, path.suffix == ".gz") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error


def _open(path: Path, compressed: bool) -> TextIO:
    if compressed:
        return gzip.open(path, "wt", compresslevel=3, encoding="utf-8", newline="")
    return path.open("w", encoding="utf-8", newline="")


@contextmanager
def _replace_atomically(path: Path, home: Path) -> Iterator[Path]:
    if path.exists() and not path.is_file():  # A pipe or a device is written in place.
        yield path
        return
    target, home = path.resolve(), home.resolve()
    is_protected = target.parent == home and target.name.startswith(_PROTECTED_FILES)
    if is_protected or target.parent == home / JOURNAL_FOLDER:
        raise InputError(f"{path} is one of the ledger's own files. Choose another --output.")
    draft = target.with_name(f".{target.name[:100]}.{os.getpid()}.part")
    try:
        draft.touch(target.stat().st_mode & 0o777 if target.exists() else 0o666, exist_ok=False)
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
