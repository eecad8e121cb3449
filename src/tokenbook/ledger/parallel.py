"""Runs a job over a large SQLite ledger on several cores, each of which takes spans of time.

The first process does any span for which a worker gives no usable result, and so it is the one to
report errors. A worker only reads, and ends once nobody takes its results.
"""

import gc
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Query
from tokenbook.ledger.records import RecordStore
from tokenbook.ledger.sqlite.store import SqliteStore
from tokenbook.ledger.workers import cores_to_use, send_ahead
from tokenbook.model.merge import Pricer

Item = TypeVar("Item")
Job = Callable[[RecordStore, Query], Iterable[Item]]
# The versions of a span's slots, and what the job yielded for it.
_Result = tuple[dict[int, int], list[Any]]
SPAN_ROWS = 1000
# The first process does this many rows while the workers start.
HEAD_START_ROWS = 20_000
_PIPE_BYTES = 2**20


class _Span(NamedTuple):
    start_ms: int
    end_ms: int
    # An import may give all its calls one time. Such a span's result might not fit in memory.
    is_large: bool = False

    def of(self, query: Query) -> Query:
        return replace(query, start_ms=self.start_ms, end_ms=self.end_ms)


def map_spans(
    store: RecordStore,
    query: Query,
    job: Job[Item],
    item_type: Any,
    is_busy: bool = False,
    span_rows: int = 0,
) -> Generator[Item, None, None]:
    """Yield what the job yields for consecutive parts of the query's period.

    The job must be picklable. Inside `reading`, all results are those of that snapshot. With
    `is_busy`, the caller has much to do with each result, and so takes no share of the spans.
    """
    count, span_rows = cores_to_use() - 1, span_rows or SPAN_ROWS
    is_local = isinstance(store, SqliteStore)
    spans = list(_spans(store, query, span_rows)) if count and is_local else []
    if len(spans) * span_rows <= 2 * HEAD_START_ROWS + span_rows:
        yield from job(store, query)
        return
    shared = [span for span in spans[HEAD_START_ROWS // span_rows :] if not span.is_large]
    is_snapshot = store.db.in_transaction
    decode = msgspec.msgpack.Decoder(tuple[dict[int, int], list[item_type]]).decode
    sources: dict[_Span, IO[bytes]] = {}
    with ExitStack() as workers:
        for number in range(count):
            share = shared[number :: count + (not is_busy)]
            with suppress(OSError, pickle.PicklingError):  # As for a time zone with no name.
                task = cast(SqliteStore, store).path, query, job, share, is_snapshot
                sources |= dict.fromkeys(share, _start_worker(workers, task))
        for span in spans:
            if result := _receive(sources.get(span), decode):
                versions, items = result
                if not is_snapshot or versions == store.slot_versions(*span[:2]):
                    yield from items
                    continue
            yield from job(store, span.of(query))


def _spans(store: RecordStore, query: Query, rows: int) -> Iterator[_Span]:
    start_ms, end_ms = query.span_ms
    sql = "SELECT time_ms FROM call_rows WHERE time_ms >= ? AND time_ms < ? ORDER BY 1 LIMIT ?, 1"
    while found := store.db.execute(sql, (start_ms, end_ms, rows)).fetchone():
        span = _Span(start_ms, max(found[0], start_ms + 1), is_large=found[0] == start_ms)
        yield span
        start_ms = span.end_ms
    yield _Span(start_ms, end_ms)


def _start_worker(workers: ExitStack, task: object) -> IO[bytes]:
    """This does not fork, since a child would take the parent's SQLite locks for its own."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pipesize=_PIPE_BYTES,
    )
    workers.enter_context(process)
    workers.callback(process.kill)
    with cast(IO[bytes], process.stdin) as tasks:
        pickle.dump(task, tasks)
    return cast(IO[bytes], process.stdout)


def _receive(results: IO[bytes] | None, decode: Callable[[bytes], _Result]) -> _Result | None:
    if results and not results.closed:
        try:
            return decode(pickle.load(results))
        except Exception:  # The worker has died, or something else has printed to its output.
            results.close()
    return None


def _results(
    path: Path, query: Query, job: Job[Any], spans: Sequence[_Span], is_snapshot: bool
) -> Iterator[bytes]:
    # A job that needs prices brings its own.
    with closing(SqliteStore(path, cast(Pricer, None))) as store:
        for span in spans:
            with store.reading() if is_snapshot else nullcontext():
                result = store.slot_versions(*span[:2]), list(job(store, span.of(query)))
            yield msgspec.msgpack.encode(result)


def _send(result: bytes) -> None:
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    gc.set_threshold(50_000)
    send_ahead(_results(*pickle.load(sys.stdin.buffer)), _send)
