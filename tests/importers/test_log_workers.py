"""Agent logs that other processes read. The result must be that of reading them in one."""

import gzip
import multiprocessing
import threading
from contextlib import contextmanager

import pytest

from tests.importers.test_history import Ledger
from tests.support import agent_logs as logs
from tests.support.agent_logs import claude_reply, claude_route, claude_user, jsonl, write
from tokenbook.importers import batch, files, log_workers
from tokenbook.importers.log_workers import LogWorkers

# 1,000 tokens in and 100 out.
CALL = 3_000_000


@contextmanager
def other_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.fixture
def taken(monkeypatch):
    """Start two workers for any folder, and list the files that they have read."""
    monkeypatch.setattr(files, "WORKERS_ABOVE_BYTES", 0)
    monkeypatch.setattr(log_workers, "worker_count", lambda: 2)
    names, take = [], LogWorkers.take

    def noting(self, path):
        log = take(self, path)
        names.extend([path.name] if log else [])
        return log

    monkeypatch.setattr(LogWorkers, "take", noting)
    yield names
    assert not multiprocessing.active_children()


def write_mixed_logs(folder):
    unfinished = claude_reply("msg_a", output=8, stop=None)
    write(folder / "a.jsonl", claude_user(), unfinished, {"type": "new-kind"})
    # A resumed session has a fuller copy of the call, and shows how it was paid for.
    write(folder / "b.jsonl", claude_route("key"), claude_reply("msg_a"), claude_reply("msg_b"))
    write(folder / "c.jsonl", claude_reply("msg_c"), claude_reply("msg_x", timestamp=None))
    record, count = logs.codex_record("resp_d", (1000, 100)), logs.codex_count(*[(1000, 100)] * 2)
    write(folder / "d.jsonl", *logs.codex_opening(), record, count)
    chat = jsonl(logs.GEMINI_HEADER, logs.gemini_reply())
    (folder / "e.jsonl.gz").write_bytes(gzip.compress(chat.encode()))
    (folder / "f.jsonl").write_text(jsonl(claude_reply("msg_f"), claude_reply("msg_g"))[:-20])
    (folder / "g.txt").write_text("the output of a tool\n")
    write(folder / "h.jsonl", claude_user())
    return folder


@pytest.mark.parametrize("start", [other_thread, pytest.MonkeyPatch.context], ids=["spawn", "fork"])
@pytest.mark.parametrize("batch_records", [1, 5000])
def test_workers_read_plain_logs_and_leave_the_rest(home, taken, monkeypatch, start, batch_records):
    monkeypatch.setattr(batch, "BATCH_RECORDS", batch_records)
    ledger = Ledger(home)
    folder = write_mixed_logs(ledger.folder / "logs")
    with start():
        outcome = ledger.read(folder, billed=True)
    assert taken == ["a.jsonl", "b.jsonl", "d.jsonl", "e.jsonl.gz", "h.jsonl"]
    assert (outcome.added, outcome.rejected, outcome.skipped.count) == (6, 1, 1)
    assert outcome.added + outcome.updated + outcome.duplicate == 8
    assert ledger.fields("cost_nanos", "usage_status") == [(CALL, "final")] * 6
    assert ledger.messages == [
        f"{folder}/c.jsonl, line 2: the call has no `timestamp` with a time zone"
    ]

    # The workers' bookmarks keep the place, and the model that Codex named earlier.
    write(folder / "d.jsonl", logs.codex_record("resp_e", (1000, 100)), mode="a")
    later = ledger.read(folder, billed=True)
    assert (later.added, later.read_before, later.cost_nanos) == (1, 8, CALL)
    ledger.undo(0)
    assert ledger.fields("response_id") == [("resp_e",)]


def test_a_copy_that_shows_its_billing_leaves_no_question(home, taken):
    ledger = Ledger(home)
    write(ledger.folder / "logs/a.jsonl", claude_reply())
    write(ledger.folder / "logs/b.jsonl", claude_route("key"), claude_reply())
    outcome = ledger.read(ledger.folder / "logs")
    assert (len(taken), outcome.cost_nanos) == (2, CALL)
    assert outcome.billing_decisions == {("claude-code", "billed", "log")}


def test_the_files_of_killed_workers_are_still_imported(home, taken, monkeypatch):
    start = LogWorkers.__init__

    def start_and_kill(self, *arguments):
        start(self, *arguments)
        for child in multiprocessing.active_children():
            child.kill()

    monkeypatch.setattr(LogWorkers, "__init__", start_and_kill)
    ledger = Ledger(home)
    for number in range(20):
        write(ledger.folder / f"logs/{number}.jsonl", claude_reply(f"msg_{number}"))
    assert ledger.read(ledger.folder / "logs", billed=True).cost_nanos == 20 * CALL
