import threading

from tests.support.product import eventually
from tokenbook.metering.background import MAX_WAITING_BYTES, BackgroundQueue


def test_a_stalled_disk_stalls_no_caller_and_holds_bounded_memory(caplog):
    chores, begun, freed, done = BackgroundQueue(), threading.Event(), threading.Event(), []
    chores.add(lambda: (begun.set(), freed.wait(20)))
    assert begun.wait(20)
    for number in range(5):
        chores.add(lambda number=number: done.append(number), MAX_WAITING_BYTES // 2 + 1)
    freed.set()
    eventually(lambda: len(done) == 2)
    chores.add(lambda: done.append("later"))
    eventually(lambda: "later" in done)
    assert done == [0, 1, "later"]
    assert caplog.text.count("some are left out") == 1


def test_a_fault_is_told_without_its_text_and_the_work_goes_on(caplog):
    chores, done = BackgroundQueue(), threading.Event()
    chores.add(lambda: int("words of a prompt"))
    chores.add(done.set)
    assert done.wait(20)
    assert "ValueError" in caplog.text
    assert "words of a prompt" not in caplog.text
