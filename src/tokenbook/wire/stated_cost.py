"""The price of a call as its host states it, read with no float in between."""

from decimal import Decimal
from typing import Any

from tokenbook.model.money import EXACT_JSON, to_nanos

_TICKS_PER_USD = 10**10
_MAX_USD = 1_000_000
_OWN_KEY = "the provider is taken to bill your own key what OpenRouter says it costs"


def stated_cost(
    provider: str, raw_usage: bytes | None, raw_cost: bytes | None
) -> tuple[int | None, str | None]:
    """Nano-dollars, and what they assume. A cost whose unit is not certain is passed over."""
    usage = _object(raw_usage)
    cost = usage.get("cost")
    if provider == "xai":  # Hosts that resell its models pass the field on as 0.
        return _amount(usage.get("cost_in_usd_ticks"), _TICKS_PER_USD), None
    if isinstance(cost, dict):  # Perplexity
        in_dollars = cost.get("currency", "USD" if provider == "perplexity" else None) == "USD"
        return _amount(cost.get("total_cost")) if in_dollars else None, None
    if usage.get("is_byok"):  # OpenRouter's cost is then only its fee.
        details = usage.get("cost_details")
        upstream = (
            _amount(details.get("upstream_inference_cost")) if isinstance(details, dict) else None
        )
        fee = _amount(cost)
        return (None, None) if fee is None or upstream is None else (fee + upstream, _OWN_KEY)
    if provider == "openrouter" or "is_byok" in usage:
        return _amount(cost), None
    venice = _object(raw_cost)
    # A call paid in Venice's own token states 0 dollars.
    return None if venice.get("diem") else _amount(venice.get("usd")), None


def _object(raw: bytes | None) -> dict[str, Any]:
    value = EXACT_JSON.decode(raw) if raw else None
    return value if isinstance(value, dict) else {}


def _amount(value: object, per_usd: int = 1) -> int | None:
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        return None
    if not 0 <= value <= _MAX_USD * per_usd:
        return None
    # Past this, an exponent of millions would make the exact fraction enormous.
    if Decimal(value).adjusted() < -30:
        return 0
    return to_nanos(Decimal(value), per_usd)
