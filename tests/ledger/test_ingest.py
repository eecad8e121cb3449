from contextlib import closing

from tests.support.clickhouse import ledger_at
from tests.support.records import NOON, finished, started
from tokenbook.ledger import ingest
from tokenbook.ledger.journal import Journal
from tokenbook.ledger.opening import catch_up
from tokenbook.ledger.query import Query


def test_calls_that_span_the_pieces_of_a_batch_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(ingest, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(ingest, "_RECORDS_IN_CACHE", 4)
    with ledger_at(tmp_path, None) as store, closing(Journal(tmp_path)) as journal:
        for n in range(60):
            journal.append(started(f"c{n}", time_ms=NOON + n, writer=journal.writer))
            if n >= 9:
                journal.append(finished(f"c{n - 9}", time_ms=NOON + n - 9))
        journal.append(started("c0", time_ms=NOON, writer=journal.writer))  # A replay.
        catch_up(tmp_path, store)
        assert store.sums(Query(), ("calls", "cost_nanos")) == {(): (60, 51 * 100)}
        assert {call.id for call in store.in_flight(None)} == {f"c{n}" for n in range(51, 60)}
        assert store.faults() == []
