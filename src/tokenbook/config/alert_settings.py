"""What the `[alerts]` table can say."""

import re
from decimal import Decimal
from typing import Annotated, ClassVar, Literal

import msgspec

RuleName = Literal[
    "threshold", "refusal", "forecast", "spike", "errors", "unpriced", "gap", "silence", "digest"
]
_Count = Annotated[int, msgspec.Meta(gt=0, le=10_000)]


class AlertSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {
        "alerts": "a table headed [alerts]",
        "notify": 'notify = ["json://127.0.0.1:9001/hook"], in brackets',
        "off": 'off = ["spike"], from threshold, refusal, forecast, spike, errors, unpriced, gap, '
        "silence and digest",
        "burst": "burst = 10",
        "forecast_percent": "forecast_percent = 100, in whole percent",
        "spike_factor": "spike_factor = 3",
        "spike_min_usd": "spike_min_usd = 2",
        "errors_percent": "errors_percent = 20, in whole percent",
        "errors_min_calls": "errors_min_calls = 10",
        "errors_minutes": "errors_minutes = 15, up to 1440",
        "unpriced_min_calls": "unpriced_min_calls = 1",
        "gap_min_usd": "gap_min_usd = 1",
        "silence_hours": "silence_hours = 12, up to 72",
        "digest": 'digest = "daily" or "weekly"',
        "digest_hour": "digest_hour = 8, from 0 to 23",
    }

    notify: tuple[str, ...] = ()
    off: tuple[RuleName, ...] = ()
    # How many alerts a day one subject may raise at once, before it is held to one an hour.
    burst: _Count = 10
    forecast_percent: _Count = 100
    spike_factor: Decimal = Decimal(3)
    spike_min_usd: Decimal = Decimal(2)
    errors_percent: Annotated[int, msgspec.Meta(gt=0, le=100)] = 20
    errors_min_calls: _Count = 10
    errors_minutes: Annotated[int, msgspec.Meta(gt=0, le=1440)] = 15
    unpriced_min_calls: _Count = 1
    gap_min_usd: Decimal = Decimal(1)
    silence_hours: Annotated[int, msgspec.Meta(gt=0, le=72)] = 12
    digest: Literal["daily", "weekly"] | None = None
    digest_hour: Annotated[int, msgspec.Meta(ge=0, le=23)] = 8

    def __post_init__(self) -> None:
        for name, least in (("spike_factor", 1), ("spike_min_usd", 0), ("gap_min_usd", 0)):
            value = getattr(self, name)
            if not (value.is_finite() and least <= value <= 10**9):
                raise ValueError(
                    f"`{name}` must be from {least} to a billion. Write {self.EXAMPLES[name]}"
                )
        for number, url in enumerate(self.notify, 1):
            if not re.match(r"[a-zA-Z0-9]{1,32}://", url):
                raise ValueError(
                    f"`notify` #{number} is not an Apprise URL. Write {self.EXAMPLES['notify']}"
                )

    def __repr__(self) -> str:
        # The URLs hold secrets.
        return f"AlertSettings({len(self.notify)} channels)"
