import sqlite3

import pytest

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
