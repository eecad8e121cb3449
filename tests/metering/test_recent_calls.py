"""How often complete calls are measured, to calibrate the estimates of others."""

import pytest
from msgspec.structs import replace

from tokenbook.metering import recent_calls
from tokenbook.metering.recent_calls import RecentCalls
from tokenbook.model.call import Call
from tokenbook.model.estimate import EstimateBasis

CALL = Call(
    id="c",
    time_ms=0,
    recorded_ms=0,
    source="proxy",
    api="chat",
    endpoint="",
    provider="openai",
    model="m",
)


def measured(recent, monkeypatch, calls, gap_seconds):
    found = []
    for number in range(calls):
        monkeypatch.setattr(recent_calls, "monotonic", lambda n=number: n * gap_seconds)
        call = replace(CALL, id=str(number))
        if recent.should_measure(call):
            call = replace(call, likely_basis=EstimateBasis(prompt_tokens=10))
            found.append(call)
        recent.add(call, "m")
    return found


@pytest.mark.parametrize(("is_import", "gap_seconds"), [(False, 0.1), (True, 0)])
def test_the_first_three_calls_are_measured_and_one_in_24(
    tmp_path, monkeypatch, is_import, gap_seconds
):
    assert len(measured(RecentCalls(tmp_path, is_import), monkeypatch, 2400, gap_seconds)) == 103


def test_a_busy_model_is_measured_twice_a_second_and_keeps_its_samples(tmp_path, monkeypatch):
    recent = RecentCalls(tmp_path)
    found = measured(recent, monkeypatch, 4800, 0.001)
    # A burst of 21, and then 2 a second for 4.8 seconds.
    assert len(found) == 21 + 9
    assert [call for call in recent.history(None, CALL).calls if call.likely_basis] == found[-2:]
