"""An alert: as a rule finds it, and as the history keeps it."""

from typing import Literal

import msgspec

from tokenbook.config.sections import RuleName
from tokenbook.model.periods import DAY_MS

AlertLevel = Literal["info", "warning", "critical"]
# Longer than any period that ends.
_KEPT_MS = 70 * DAY_MS
FOREVER_MS = 100 * 365 * DAY_MS


class PendingAlert(msgspec.Struct, frozen=True, kw_only=True):
    rule: RuleName
    level: AlertLevel = "warning"
    title: str
    lines: list[str]
    # A name for each fact that it tells. No fact is told again until `quiet_ms` have passed.
    facts: list[str]
    quiet_ms: int = _KEPT_MS
    # Findings with one subject share an allowance of messages.
    subject: str | None = None


class Delivery(msgspec.Struct, frozen=True):
    # The URL's scheme and its place in the settings, such as "slack #1".
    channel: str
    attempts: int
    delivered_ms: int | None
    # Why the last attempt failed.
    failure: str | None


class Alert(msgspec.Struct, frozen=True):
    """`title` and `body` are plain text, and hold users' own."""

    id: int
    time_ms: int
    rule: RuleName
    level: AlertLevel
    title: str
    body: str
    deliveries: tuple[Delivery, ...] = ()

    @property
    def status(self) -> Literal["recorded", "pending", "delivered"]:
        if not self.deliveries:
            return "recorded"
        return "delivered" if all(d.delivered_ms for d in self.deliveries) else "pending"
