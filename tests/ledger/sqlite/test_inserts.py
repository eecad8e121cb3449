import sqlite3

import pytest

from tests.support.clickhouse import ledger_at
from tests.support.records import NOON, finished
from tests.support.varied import add
from tokenbook.ledger.query import Query
from tokenbook.ledger.sqlite.inserts import insert_columns


@pytest.mark.parametrize("count", [1, 2, 127, 128, 129, 143, 144, 1000])
def test_every_value_reaches_its_own_row_and_column(count):
    db = sqlite3.connect(":memory:")
    db.execute("CREATE TABLE t (empty, number, same, odd_one, sometimes, same_too)")
    rows = [
        (None, n, "a", "b" if n == 1 else "c", None if n % 3 else b"\x00", 0) for n in range(count)
    ]
    names = "empty", "number", "same", "odd_one", "sometimes", "same_too"

    shared = insert_columns(db, "t", dict(zip(names, zip(*rows, strict=True), strict=True)))

    assert db.execute("SELECT * FROM t ORDER BY rowid").fetchall() == rows
    if count > 1:
        assert shared == {"empty": None, "same": "a", "same_too": 0}


def test_odd_values_come_back_as_they_were_inserted_and_updated(tmp_path):
    text = 'a\x00"\\\n\x7f\u2028모델😀'
    odd = {"user": text, "session": "", "tags": {text: text}, "usage_note": "null"}
    odd |= {"prefixes": b"\x00\xff", "stated_nanos": 2**63 - 1, "raw_usage_json": '{"a": 1.10}'}
    first = [finished("odd", **odd), finished("plain", time_ms=NOON + 1)]
    swapped = [finished("odd", revision=9), finished("plain", time_ms=NOON + 1, revision=9, **odd)]
    with ledger_at(tmp_path, None) as store:
        for calls in (first, swapped):
            add(store, calls)
            assert list(store.calls(Query())) == calls
            assert [row.call for row in store.rows(Query())] == calls
            assert store.faults() == []
