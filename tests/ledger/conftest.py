import pytest

from tests.support.records import NOON
from tokenbook.ledger.sqlite import column_summaries, hourly_rollups, reader
from tokenbook.model.periods import DAY_MS


@pytest.fixture
def always_by_columns(monkeypatch):
    """A few hundred calls go the way of millions: in several frames, whose summaries are kept."""
    monkeypatch.setattr(reader, "FEW_CALLS", -1)
    monkeypatch.setattr(reader.daily_rollups, "rollup_for", lambda *_: None)
    monkeypatch.setattr(column_summaries, "MIN_CALLS_TO_KEEP", 0)
    monkeypatch.setattr(column_summaries, "FRAME_CALLS", 64)
    # Some of the calls are of today and later, whose blocks are smaller.
    for module in hourly_rollups, column_summaries:
        monkeypatch.setattr(module, "now_ms", lambda: NOON + 36 * DAY_MS)
