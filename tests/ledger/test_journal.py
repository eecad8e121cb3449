import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.clickhouse import ledger_at, use_store
from tests.support.records import finished, started
from tokenbook.ledger import journal as journal_module
from tokenbook.ledger.journal import Journal
from tokenbook.ledger.query import Query

# Finishes some calls, begins one more, and dies half way through a line.
DYING_WRITER = """
import os, pathlib, sys
from tests.support.records import finished, started
from tokenbook.ledger import journal as module
module.SEGMENT_BYTES = 20_000
home, name = pathlib.Path(sys.argv[1]), sys.argv[2]
journal = module.Journal(home)
for number in range(500):
    journal.append(started(f"{name}{number}", writer=journal.writer))
    journal.append(finished(f"{name}{number}"))
journal.append(started(f"{name}-lost", writer=journal.writer))
with max((home / "journal").glob(f"{journal.writer}.*.jsonl")).open("ab") as file:
    file.write(b'{"v":1,"id":"to')
os._exit(9)
"""


@pytest.fixture
def url(new_store_url):
    return new_store_url()


def statuses(home, url):
    with ledger_at(home, url) as store:
        return {call.id: call.usage_status for call in store.calls(Query())}


def test_a_call_is_pending_while_its_writer_lives_and_missing_after(tmp_path, url):
    journal = Journal(tmp_path)
    journal.append(started("a", writer=journal.writer))
    journal.append(finished("job", "r", usage_status="pending"))
    assert statuses(tmp_path, url) == {"a": "pending", "job": "pending"}
    journal.close()
    assert statuses(tmp_path, url) == {"a": "missing", "job": "pending"}


def test_dead_writers_are_recovered_exactly_once_by_racing_readers(tmp_path, url, product):
    use_store(product.home, url)
    root = Path(__file__).parents[2]
    writers = [
        subprocess.Popen([sys.executable, "-c", DYING_WRITER, product.home, name], cwd=root)
        for name in "abc"
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: product.report(), range(4)))
        assert [writer.wait() for writer in writers] == [9, 9, 9]
        reports = list(pool.map(lambda _: product.report()["total"], range(4)))
    for total in reports:
        assert (total["calls"], total["input_tokens"]) == (1503, 150_000)
    lost = product.calls("--where", "usage_status=missing")
    assert sorted(call["id"] for call in lost) == ["a-lost", "b-lost", "c-lost"]
    assert list((product.home / "journal").iterdir()) == []


def test_a_journal_that_is_read_again_adds_nothing(tmp_path, url):
    journal = Journal(tmp_path / "home")
    journal.append(started("a", writer=journal.writer))
    journal.append(finished("a"))
    journal.close()
    shutil.copytree(tmp_path / "home/journal", tmp_path / "copy")
    assert statuses(tmp_path / "home", url) == {"a": "final"}
    shutil.copytree(tmp_path / "copy", tmp_path / "home/journal", dirs_exist_ok=True)
    with ledger_at(tmp_path / "home", url) as store:
        assert store.totals(Query())[()].cost_nanos == 100


def test_stored_segments_of_a_live_writer_are_deleted(tmp_path, url, monkeypatch):
    monkeypatch.setattr(journal_module, "SEGMENT_BYTES", 1000)
    journal = Journal(tmp_path)
    for number in range(50):
        journal.append(finished(f"c{number}"))
    assert len(statuses(tmp_path, url)) == 50
    assert len(list(tmp_path.glob("journal/*.jsonl"))) == 1
    journal.close()


def test_a_damaged_line_is_set_aside_and_the_rest_go_in(tmp_path, url, caplog):
    journal = Journal(tmp_path)
    journal.append(finished("a"))
    with next(tmp_path.glob("journal/*.jsonl")).open("ab") as file:
        file.write(b"\x00\x00garbage\n")
    journal.append(finished("b"))
    journal.close()
    assert set(statuses(tmp_path, url)) == {"a", "b"}
    assert (tmp_path / "journal/unreadable.txt").read_bytes() == b"\x00\x00garbage\n"
    assert "unreadable.txt" in caplog.text
