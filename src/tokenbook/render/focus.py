"""Calls as a FOCUS 1.2 cost and usage dataset: one row for each charge line."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import lru_cache

import msgspec

from tokenbook.metering.tags import Tags
from tokenbook.model.call import BILLED, SUBSCRIPTION, Call, Charge
from tokenbook.model.money import usd_text
from tokenbook.model.periods import DAY_MS, from_ms
from tokenbook.model.usage import is_token_kind

# fmt: off
_OF_THE_LINE = (
    "BilledCost", "EffectiveCost", "ContractedCost", "ListCost", "PricingQuantity", "PricingUnit",
    "ConsumedQuantity", "ConsumedUnit", "ChargeDescription", "x_Model", "x_Kind", "x_Rate",
    "x_RatePer",
)
_OF_THE_CALL = (
    "ChargePeriodStart", "ChargePeriodEnd", "BillingPeriodStart", "BillingPeriodEnd",
    "BillingAccountId", "BillingAccountName", "ProviderName", "PublisherName", "InvoiceIssuerName",
    "ServiceName", "Tags", "x_CallId", "x_Tier", "x_Billing", "x_CostStatus", "x_CostNote",
)
# fmt: on
_FIXED = {
    "BillingCurrency": "USD",
    "ChargeCategory": "Usage",
    "ChargeClass": None,
    "ChargeFrequency": "Usage-Based",
    "ServiceCategory": "AI and Machine Learning",
    "ServiceSubcategory": "Generative AI",
}
COLUMNS = (*_OF_THE_LINE, *_OF_THE_CALL, *_FIXED)
_UNITS = {
    "audio": "Seconds",
    "paused_audio": "Seconds",
    "video": "Seconds",
    "characters": "Characters",
    "storage": "Token-Seconds",
    "container": "Containers",
    "image_generation": "Images",
}


class OmittedCalls(msgspec.Struct):
    """The calls that the rows do not show in full. FOCUS has no way to write an unknown cost."""

    unknown: int = 0
    partial: int = 0
    subscription: int = 0


def focus_rows(calls: Iterable[Call], shortfall: OmittedCalls) -> Iterator[tuple[object, ...]]:
    """Values in the order of COLUMNS. `shortfall` is complete when the last has been taken."""
    for call in calls:
        if call.billing == SUBSCRIPTION:
            shortfall.subscription += call.weight
        elif call.cost_nanos is None:
            shortfall.unknown += call.weight
        else:
            shortfall.partial += call.weight * (call.cost_status == "partial")
            shared = _of_the_call(call)
            if call.billing != BILLED:  # What a free call is worth is known only for the whole.
                whole = Charge(call.model, "call", call.weight, 0, None, None, 0)
                yield _of_the_line(whole, call) + shared
                continue
            for charge in call.charges:
                if charge.cost_nanos is not None:
                    yield _of_the_line(charge, call) + shared


def _of_the_line(charge: Charge, call: Call) -> tuple[object, ...]:
    cost = usd_text(charge.cost_nanos or 0)
    listed = cost if call.billing == BILLED else usd_text(call.list_nanos or 0)
    quantity = charge.quantity, _unit(charge.kind)
    description = f"{charge.model} {charge.kind}" if charge.model else charge.kind
    rate = (None, None) if charge.rate is None else (f"{charge.rate:f}", charge.per)
    return (
        cost,
        cost,
        cost,
        listed,
        *quantity,
        *quantity,
        description,
        charge.model,
        charge.kind,
        *rate,
    )


def _of_the_call(call: Call) -> tuple[object, ...]:
    second, provider = call.time_ms // 1000, call.provider
    tags = Tags(call.feature, call.user, call.session, call.tags).as_dict()
    return (
        _moment(second),
        _moment(second + 1),
        *_month(call.time_ms // DAY_MS),
        f"{provider}/{call.account}",
        call.account,
        *(provider,) * 3,
        f"{provider} API",
        msgspec.json.encode(tags).decode() if tags else None,
        call.id,
        call.tier,
        call.billing,
        call.cost_status,
        call.cost_note,
        *_FIXED.values(),
    )


@lru_cache(maxsize=256)
def _unit(kind: str) -> str:
    if is_token_kind(kind):
        return "Tokens"
    return "Pages" if kind.startswith("page") else _UNITS.get(kind, "Requests")


@lru_cache(maxsize=4)
def _moment(second: int) -> str:
    return f"{from_ms(second * 1000).isoformat()[:19]}Z"


@lru_cache(maxsize=4)
def _month(day: int) -> tuple[str, str]:
    first = from_ms(day * DAY_MS).replace(day=1)
    return f"{first:%Y-%m}-01T00:00:00Z", f"{first + timedelta(days=31):%Y-%m}-01T00:00:00Z"
