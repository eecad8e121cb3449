import threading

from tests.support.product import eventually
from tokenbook.metering.prompts import MAX_WAITING_BYTES, BackgroundQueue


def test_a_stalled_disk_stalls_no_caller_and_holds_bounded_memory(caplog):
    queue, begun, freed, done = BackgroundQueue(), threading.Event(), threading.Event(), []
    queue.add(lambda: (begun.set(), freed.wait(20)))
    assert begun.wait(20)
    for number in range(5):
        queue.add(lambda number=number: done.append(number), MAX_WAITING_BYTES // 2 + 1)
    freed.set()
    eventually(lambda: len(done) == 2)
    queue.add(lambda: done.append("later"))
    eventually(lambda: "later" in done)
    assert done == [0, 1, "later"]
    assert caplog.text.count("some are left out") == 1


def test_an_error_is_logged_without_its_message_and_later_tasks_run(caplog):
    queue, done = BackgroundQueue(), threading.Event()
    queue.add(lambda: int("words of a prompt"))
    queue.add(done.set)
    assert done.wait(20)
    assert "ValueError" in caplog.text
    assert "words of a prompt" not in caplog.text
