"""Alerts as people and programs read them."""

from collections.abc import Iterable
from datetime import tzinfo
from typing import Any

from tokenbook.alerts.alert import Alert, Delivery
from tokenbook.model.periods import from_ms


def alerts_text(alerts: Iterable[Alert], zone: tzinfo) -> str:
    blocks = []
    for alert in alerts:
        lines = [*alert.body.split("\n"), *map(_delivery_text, alert.deliveries)]
        time = from_ms(alert.time_ms).astimezone(zone)
        blocks.append("\n    ".join([f"{time:%Y-%m-%d %H:%M}  {alert.title}", *lines]))
    return "\n\n".join(blocks)


def _delivery_text(delivery: Delivery) -> str:
    if delivery.delivered_ms:
        return f"Sent to {delivery.channel}."
    why = f": on attempt {delivery.attempts:,}, {delivery.failure}" if delivery.failure else ""
    return f"Not yet sent to {delivery.channel}{why}."


def alert_json(alert: Alert) -> dict[str, Any]:
    return {
        "id": alert.id,
        "time": from_ms(alert.time_ms),
        **{name: getattr(alert, name) for name in ("rule", "level", "title", "body", "status")},
        "deliveries": [
            {
                "channel": delivery.channel,
                "attempts": delivery.attempts,
                "delivered_at": delivery.delivered_ms and from_ms(delivery.delivered_ms),
                "failure": delivery.failure,
            }
            for delivery in alert.deliveries
        ],
    }
