"""Reads and prices whole agent logs in other processes, while the first one stores them.

A worker gives up on a file that holds anything but an agent's entries, or that needs a message. The
import then reads that file as it does any other. A worker ends once nobody takes its results.
"""

import gc
import io
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec

from tokenbook.config.settings import Settings
from tokenbook.importers import inputs
from tokenbook.importers.agents.billing import LogBilling
from tokenbook.importers.agents.log import BestCalls, PricedCall, meter_logged_calls
from tokenbook.importers.bookmark import Bookmark, file_version, new_bookmark
from tokenbook.importers.lines import LineMeters, LineReader, has_usage
from tokenbook.importers.options import ImportOptions
from tokenbook.ledger.workers import cores_to_use, send_ahead
from tokenbook.model.errors import TokenbookError
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.catalog import Catalog

Job = tuple[Path, Settings, ImportOptions, LogBilling]
# This keeps memory bounded. A longer log is read in batches.
_MAX_CALLS = 20_000


class ReadLog(msgspec.Struct):
    """A log that has been read to its end."""

    bookmark: Bookmark
    calls: list[PricedCall]


_decode = msgspec.msgpack.Decoder(ReadLog | None).decode


def worker_count() -> int:
    cores = cores_to_use()
    return cores if cores > 1 else 0


class LogWorkers:
    """Shares out the files in turn. `take` must be called for each, in the same order."""

    def __init__(self, job: Job, paths: Sequence[Path]) -> None:
        # A fork need not import anything, but is safe only on Linux and without other threads.
        can_fork = sys.platform == "linux" and threading.active_count() == 1
        context = get_context("fork") if can_fork else get_context("spawn")
        self._processes: list[BaseProcess] = []
        self._results: list[Connection] = []
        self._sources: dict[Path, Connection] = {}
        count = worker_count()
        with suppress(OSError):  # The import itself reads the files that get no worker.
            for share in (paths[start::count] for start in range(count)):
                results, output = context.Pipe()
                self._results.append(results)
                inherited = self._results if can_fork else []
                arguments = job, share, output, inherited
                with output:
                    process = context.Process(target=_work, args=arguments, daemon=True)
                    process.start()
                self._processes.append(process)
                self._sources |= dict.fromkeys(share, results)

    def take(self, path: Path) -> ReadLog | None:
        """Return None for a file that no worker has read."""
        if results := self._sources.pop(path, None):
            with suppress(EOFError, OSError, msgspec.DecodeError):
                read: ReadLog | None = _decode(results.recv_bytes())
                return read
        return None

    def close(self) -> None:
        for results in self._results:
            results.close()
        for process in self._processes:
            process.kill()
            process.join()


def _work(
    job: Job,
    paths: Sequence[Path],
    output: Connection,
    inherited: Sequence[Connection],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the first process.
    gc.freeze()
    for results in inherited:  # Or else a worker would never see that the import has ended.
        results.close()
    home, settings, options, billing = job

    def encoded_log(path: Path) -> bytes:
        with suppress(OSError, TokenbookError, OverflowError, UnicodeError):
            return msgspec.msgpack.encode(_read_log(path, book, options, meters, billing))
        return msgspec.msgpack.encode(None)

    with suppress(OSError, TokenbookError):
        book = PriceBook(settings, Catalog(home))
        meters = LineMeters(book, options, None)
        send_ahead(map(encoded_log, paths), output.send_bytes)


def _read_log(
    path: Path, book: PriceBook, options: ImportOptions, meters: LineMeters, billing: LogBilling
) -> ReadLog | None:
    bookmark, best = new_bookmark(options, os.path.realpath(path)), BestCalls()
    bookmark.version = file_version(path)
    read = LineReader(meters, bookmark.logs, Counter()).read
    with path.open("rb") as file, inputs.decompressed(file) as text:
        head, blocks = inputs.read_head(text)
        if inputs.is_document(head) or not has_usage(inputs.first_lines(head), True, meters.rows):
            return None
        for block in blocks:
            if not block.endswith(b"\n") or len(best) > _MAX_CALLS:
                return None
            lines = io.BytesIO(block).readlines()
            for line in lines:
                if type(calls := read(line)) is not tuple:
                    return None
                if calls:
                    best.add(calls)
                    bookmark.calls += len(calls)
                else:
                    bookmark.note_line_without_calls(line)
            bookmark.move_past(memoryview(block), len(lines))
    bookmark.has_agent_calls = bool(bookmark.calls)
    return ReadLog(bookmark, meter_logged_calls(book, billing, best.values()))
