"""Anthropic's cost and usage reports, legacy and analytics. Amounts are in cents."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from tokenbook.model.periods import DAY_MS, HOUR_MS, from_ms, parse_call_time_ms, to_ms
from tokenbook.providers.bills import Bill, BillLine
from tokenbook.reconcile.counts import anthropic_counts, count
from tokenbook.reconcile.providers.admin_api import Client, Item, Page
from tokenbook.reconcile.providers.base import (
    FetchFailed,
    NoSuchReport,
    Order,
    bucket_day,
    count_lines,
    dollar_nanos,
)
from tokenbook.reconcile.providers.items import Meaning, anthropic_item, tier_of

LEGACY_LAG_MS = HOUR_MS
# The longest that is documented. It stands in where a report does not say when it was refreshed.
ANALYTICS_LAG_MS = DAY_MS
ANALYTICS_BEGIN = date(2026, 1, 1)
_SPAN_DAYS, _ANALYTICS_ROWS, _CENTS_PER_USD = 31, 1000, 100
_USAGE_BY = ("model", "workspace_id", "service_tier", "speed")
# What is billed to API keys. Code execution has no product, so the report's own filter by
# product would lose it.
_API_PRODUCTS = (
    *(None, "messages_api", "message_batches_api", "managed_agents_api"),
    *("claude_console", "claude_code", "other"),
)
_NO_PRIORITY_COST = (
    "Priority Tier was used, and the legacy cost report leaves its cost out. "
    'Set bills_api = "analytics" to have it.'
)
_NO_COUNTS = "There is no usage report, so only amounts are compared."
_REVISED = "Anthropic may revise these costs until about seven days after their month ends."

_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class _Group(msgspec.Struct, kw_only=True):
    description: str | None = None
    model: str | None = None
    cost_type: str | None = None
    token_type: str | None = None
    service_tier: str | None = None
    speed: str | None = None
    workspace_id: str | None = None
    product: str | None = None


class _Cost(_Group, kw_only=True):
    amount: Decimal
    currency: str | None = None
    list_amount: Decimal | None = None


class _Timed(msgspec.Struct):
    starting_at: _Time
    ending_at: _Time


_Dated = TypeVar("_Dated", bound=_Timed)


class _Bucket(_Timed, Generic[Item]):
    results: list[Item]


class _CostRow(_Timed):
    cost: _Cost
    group: _Group = msgspec.field(default_factory=_Group)


class _UsageRow(_Timed):
    usage: dict[str, Any]
    group: _Group = msgspec.field(default_factory=_Group)


def headers(key: str, is_analytics: bool) -> dict[str, str]:
    # The legacy usage report splits by speed only under the second of these.
    beta = "analytics-usage-cost-2026-08-24" if is_analytics else "fast-mode-2026-02-01"
    return {"x-api-key": key, "anthropic-version": "2023-06-01", "anthropic-beta": beta}


def fetch_legacy(client: Client, order: Order) -> list[Bill]:
    reports = _Reports(client, order, {"bucket_width": "1d", "limit": _SPAN_DAYS})
    by = ("description", "workspace_id")
    costs = [
        _cost_line(day_ms, row, row)
        for day_ms, bucket in reports.read("cost_report", by, Page[_Bucket[_Cost]])
        for row in bucket.results
    ]
    usage = reports.read("usage_report/messages", _USAGE_BY, Page[_Bucket[dict[str, Any]]])
    settled_ms = order.asked_ms - LEGACY_LAG_MS
    try:
        counts = [
            line
            for day_ms, bucket in usage
            for row in bucket.results
            for line in _count_lines(day_ms, msgspec.convert(row, _Group), row)
        ]
    except NoSuchReport:
        return [order.bill("costs", "Anthropic's cost report", costs, settled_ms, [_NO_COUNTS])]
    # This cost report has no speed, so its standard tier may hold what fast mode cost.
    fast = {(line.start_ms, line.model, "standard") for line in counts if line.tier == "fast"}
    costs = [
        replace(line, tier=None) if (line.start_ms, line.model, line.tier) in fast else line
        for line in costs
    ]
    has_priority = any(line.tier == "priority" and order.covers(line.project) for line in counts)
    notes = [_NO_PRIORITY_COST] if has_priority else []
    return [
        order.bill("costs", "Anthropic's cost report", costs, settled_ms, notes),
        order.bill("counts", "Anthropic's usage report", counts, settled_ms),
    ]


def fetch_analytics(client: Client, order: Order) -> list[Bill]:
    if order.since < ANALYTICS_BEGIN:
        raise FetchFailed(f'analytics begin on {ANALYTICS_BEGIN}. Set bills_api = "legacy"')
    # By time, since a ranking by amount could shift between one page and the next.
    fixed = {"time_bucket_width": "1d", "limit": _ANALYTICS_ROWS, "order_by": "time"}
    reports, by = _Reports(client, order, fixed), (*_USAGE_BY, "product")
    costs = []
    seats: Counter[str] = Counter()
    by_type = (*by, "cost_type", "token_type")
    for day_ms, row in reports.read("analytics/cost", by_type, Page[_CostRow]):
        line = _cost_line(day_ms, row.group, row.cost)
        if row.group.product in _API_PRODUCTS:
            costs.append(line)
        elif order.covers(line.project):
            seats[str(row.group.product)] += line.cost_nanos or 0
    counts = None
    with suppress(NoSuchReport):
        counts = [
            line
            for day_ms, row in reports.read("analytics/usage", by, Page[_UsageRow])
            if row.group.product in _API_PRODUCTS
            for line in _count_lines(day_ms, row.group, row.usage)
        ]
    settled_ms = min(reports.refreshed_ms, default=order.asked_ms - ANALYTICS_LAG_MS)
    notes = order.left_out_note("products other than the API", seats)
    if order.until >= from_ms(order.asked_ms - 7 * DAY_MS).date().replace(day=1):
        notes.append(_REVISED)
    if counts is None:
        notes.append(_NO_COUNTS)
        return [order.bill("costs", "Anthropic's cost analytics", costs, settled_ms, notes)]
    return [
        order.bill("costs", "Anthropic's cost analytics", costs, settled_ms, notes),
        order.bill("counts", "Anthropic's usage analytics", counts, settled_ms),
    ]


class _Reports:
    def __init__(self, client: Client, order: Order, fixed: dict[str, Any]) -> None:
        self._client, self._order, self._fixed = client, order, fixed
        self.refreshed_ms: list[int] = []

    def read(
        self, report: str, by: tuple[str, ...], shape: type[Page[_Dated]]
    ) -> Iterator[tuple[int, _Dated]]:
        for window in self._order.windows(_SPAN_DAYS):
            start, end = (f"{from_ms(edge):%Y-%m-%dT%H:%M:%SZ}" for edge in window)
            query = {"starting_at": start, "ending_at": end, "group_by[]": by, **self._fixed}
            for page in self._client.pages(f"/v1/organizations/{report}", query, shape):
                refreshed_ms = parse_call_time_ms(page.data_refreshed_at)
                if refreshed_ms:
                    self.refreshed_ms.append(refreshed_ms)
                for row in page.data:
                    day_ms = bucket_day(to_ms(row.starting_at), to_ms(row.ending_at), window)
                    if day_ms and not (refreshed_ms and day_ms >= refreshed_ms):
                        yield day_ms, row


def _cost_line(day_ms: int, group: _Group, cost: _Cost) -> BillLine:
    def nanos(cents: Decimal) -> int:
        return dollar_nanos(cents, cost.currency or "USD", _CENTS_PER_USD)

    words = ", ".join(filter(None, (group.model, group.token_type or group.cost_type)))
    meaning = anthropic_item(
        group.description,
        group.model,
        group.cost_type,
        group.token_type,
        group.service_tier,
        group.speed,
    )
    return meaning.line(
        start_ms=day_ms,
        end_ms=day_ms + DAY_MS,
        item=group.description or words or "(no description)",
        cost_nanos=nanos(cost.amount),
        list_nanos=None if cost.list_amount is None else nanos(cost.list_amount),
        project=group.workspace_id,
    )


def _count_lines(day_ms: int, group: _Group, usage: dict[str, Any]) -> Iterator[BillLine]:
    meaning = Meaning(model=group.model, tier=tier_of(group.service_tier, speed=group.speed))
    # The `requests` of a row with no model are runs of code.
    requests = count(usage, "requests") if group.model and usage.get("requests") else None
    counts = anthropic_counts(usage)
    return count_lines(day_ms, "messages", meaning, counts, requests, group.workspace_id)
