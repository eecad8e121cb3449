"""Runs long queries side by side. SQLite releases the interpreter's lock while it works."""

import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from tokenbook.ledger.database import LOCK_WAIT_SECONDS
from tokenbook.ledger.workers import cores_to_use

Select = tuple[str, Mapping[str, Any]]


def select_in_threads(
    db: sqlite3.Connection, selects: Iterable[Select], read_text: Callable[[bytes], Any] = bytes
) -> Iterator[tuple[Any, ...]]:
    """Yield the one row of each query. Each has its own connection, and so its own snapshot."""
    uri = f"{Path(db.execute('PRAGMA database_list').fetchone()[2]).as_uri()}?mode=rw"

    def run(select: Select) -> tuple[Any, ...]:
        with closing(sqlite3.connect(uri, LOCK_WAIT_SECONDS, uri=True)) as own:
            own.text_factory = read_text
            return tuple(own.execute(*select).fetchone())

    count, running = cores_to_use(), deque[Future[tuple[Any, ...]]]()
    with ThreadPoolExecutor(count) as threads:
        for select in selects:
            running.append(threads.submit(run, select))
            if len(running) > count:  # Only a few results wait in memory.
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
