"""An import's messages on standard error, under a progress bar if that is a terminal."""

import sys
from typing import TYPE_CHECKING, Self

from tokenbook.render.tables import printable

if TYPE_CHECKING:
    from rich.progress import Progress


class Terminal:
    _bar: "Progress | None" = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import DownloadColumn, Progress

            columns = *Progress.get_default_columns(), DownloadColumn()
            console = Console(stderr=True, soft_wrap=True)
            self._bar = Progress(*columns, console=console, transient=True)
            self._task = self._bar.add_task("Importing", total=None)
            self._bar.start()
        return self

    def __exit__(self, *failure: object) -> None:
        if self._bar:
            self._bar.stop()

    def tell(self, message: str) -> None:
        print(printable(message), file=sys.stderr)

    def advance(self, done_bytes: int, total_bytes: int | None) -> None:
        if self._bar:
            self._bar.update(self._task, completed=done_bytes, total=total_bytes)
