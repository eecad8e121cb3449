"""What a period will have cost by its end."""

from tokenbook.model.periods import DAY_MS

# The days that set the pace. A whole week, so that a quiet weekend counts as often as it comes.
PACE_DAYS = 7


def forecast_nanos(spent: int, left_ms: int, recent: int, recent_ms: int) -> int | None:
    """`spent`, and the time left at the pace of `recent`. None until a day has set a pace."""
    return spent + recent * left_ms // recent_ms if recent_ms >= DAY_MS else None
