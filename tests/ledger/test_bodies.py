import stat
import sys
from decimal import Decimal

import msgspec
import pytest

from tokenbook.config.sections import BodySettings
from tokenbook.ledger import bodies
from tokenbook.ledger.bodies import BodyStore
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import DAY_MS, now_ms
from tokenbook.model.transcript import OMISSION, Transcript, Turn

SAID = Transcript([Turn("user", "text", "Hello")], [Turn("assistant", "text", "Hi")])


def call_of(call_id, days_ago=0):
    time_ms = now_ms() - round(days_ago * DAY_MS)
    where = dict.fromkeys(("source", "provider", "api", "endpoint"), "")
    return Call(id=call_id, time_ms=time_ms, recorded_ms=time_ms, **where)


def kept_for(days, home, **more):
    return BodyStore(home, BodySettings(store=True, keep_days=Decimal(days), **more))


def files(home):
    return list(home.rglob("*.json"))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_a_body_is_private_and_stays_in_its_folder_whatever_the_id(tmp_path):
    call = call_of("../../../outside")
    kept_for(7, tmp_path).write(call, SAID)
    (file,) = files(tmp_path)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (file, *file.parents[:2])] == [
        0o600,
        0o700,
        0o700,
    ]
    assert file.parents[1] == tmp_path / "bodies"
    assert kept_for(7, tmp_path).read(call) == SAID


def test_a_shorter_period_hides_at_once_and_deletes_to_the_minute(tmp_path):
    old, barely, young = call_of("a", 5), call_of("b", 2.0005), call_of("c", 1.9995)
    for call in (old, barely, young, call_of("expired already", 8)):
        kept_for(7, tmp_path).write(call, SAID)
    shorter = kept_for(2, tmp_path)
    assert list(map(shorter.read, (old, barely, young))) == [None, None, SAID]
    assert len(files(tmp_path)) == 3
    shorter.delete_expired()
    assert (len(files(tmp_path)), shorter.read(young)) == (1, SAID)


def test_a_longer_period_does_not_prolong_what_is_stored(tmp_path, monkeypatch):
    call, later = call_of("a"), now_ms() + 2 * DAY_MS
    kept_for(1, tmp_path).write(call, SAID)
    monkeypatch.setattr(bodies, "now_ms", lambda: later)
    assert kept_for(30, tmp_path).read(call) is None
    kept_for(30, tmp_path).delete_expired()
    assert not list((tmp_path / "bodies").iterdir())


def test_erasing_takes_only_the_calls_named(tmp_path):
    store, calls = kept_for(7, tmp_path), [call_of("a"), call_of("b", 3), call_of("c")]
    for call in calls:
        store.write(call, SAID)
    assert store.erase(["a", "b", "never stored"]) == 2
    assert list(map(store.read, calls)) == [None, None, SAID]


def test_the_last_of_the_disk_is_left_to_the_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(bodies, "RESERVED_BYTES", 2**62)
    with pytest.raises(LedgerError, match="nearly full"):
        kept_for(7, tmp_path).write(call_of("a"), SAID)
    assert not files(tmp_path)


@pytest.mark.parametrize("max_kb", [1, 8, 256])
@pytest.mark.parametrize("filling", ["word ", "비용", "\x00"])
def test_the_size_limit_is_met_without_shortening_short_turns(tmp_path, max_kb, filling):
    long = Turn("user", "text", f"start{filling * 300_000}end", filling[0] * 20)
    call, store = call_of("a"), kept_for(7, tmp_path, max_kb=max_kb)
    store.write(call, Transcript([long], SAID.answer))
    assert 900 * max_kb < files(tmp_path)[0].stat().st_size <= 1024 * max_kb
    kept = store.read(call)
    head, tail = kept.prompt[0].text.split(OMISSION)
    assert (head[:5], tail[-3:], kept.answer) == ("start", "end", SAID.answer)
    assert kept.is_shortened


def test_a_long_history_keeps_its_two_ends():
    turns = [Turn("user", "text", str(number)) for number in range(50_000)]
    kept = Transcript(turns, SAID.answer).shortened_to(8192)
    assert (kept.prompt[0], kept.prompt[-1], kept.answer) == (turns[0], turns[-1], SAID.answer)
    assert len(msgspec.json.encode(kept)) <= 8192
