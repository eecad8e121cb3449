"""OpenAI's costs and usage APIs. Amounts are in dollars."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Generic

import msgspec

from tokenbook.model.periods import DAY_MS, HOUR_MS
from tokenbook.model.usage import is_token_kind
from tokenbook.providers.bills import Bill, BillLine
from tokenbook.reconcile.counts import count, openai_counts
from tokenbook.reconcile.providers.admin_api import Client, Item, Page
from tokenbook.reconcile.providers.base import (
    NoSuchReport,
    Order,
    bucket_day,
    checked,
    count_lines,
    dollar_nanos,
)
from tokenbook.reconcile.providers.items import Meaning, openai_item, tier_of

# OpenAI states no lag. Costs are known to take hours.
LAG_MS = 12 * HOUR_MS
_COST_DAYS, _USAGE_DAYS = 180, 31
_TOKENS_IN = {"tokens": 1, "1000_tokens": 1000}
# The usage reports that count what the ledger does, and what each is split by beside the model.
_USAGE_REPORTS = {
    "completions": ("batch", "service_tier"),
    "decisions": ("batch", "service_tier"),
    "embeddings": (),
    "web_search_calls": (),
}


class _Bucket(msgspec.Struct, Generic[Item]):
    start_time: int
    end_time: int
    results: list[Item]


class _Amount(msgspec.Struct):
    value: Decimal
    currency: str | None = None

    def nanos(self) -> int:
        return dollar_nanos(self.value, self.currency or "usd")


class _Cost(msgspec.Struct):
    amount: _Amount
    list_amount: _Amount | None = None
    line_item: str | None = None
    model: str | None = None
    token_type: str | None = None
    quantity: Decimal | None = None
    quantity_unit: str | None = None
    project_id: str | None = None


class _Group(msgspec.Struct):
    model: str | None = None
    service_tier: str | None = None
    project_id: str | None = None


def headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


def fetch(client: Client, order: Order) -> list[Bill]:
    by = ("line_item", "project_id")
    rows = _rows(client, order, "costs", _COST_DAYS, by, Page[_Bucket[_Cost]])
    costs = [_cost_line(day_ms, row) for day_ms, row in rows]
    counts: list[BillLine] = []
    absent = []
    for report in _USAGE_REPORTS:
        try:
            counts += list(_count_lines(client, order, report))
        except NoSuchReport:
            # Not every organisation or gateway has every report, and no money is in them.
            absent.append(report)
    notes = [f"There is no usage report for {', '.join(absent)}, so those are not counted."]
    notes, settled_ms = notes if absent else [], order.asked_ms - LAG_MS
    if "completions" in absent:
        return [order.bill("costs", "OpenAI's costs API", costs, settled_ms, notes)]
    return [
        order.bill("costs", "OpenAI's costs API", costs, settled_ms),
        order.bill("counts", "OpenAI's usage API", counts, settled_ms, notes),
    ]


def _rows(
    client: Client,
    order: Order,
    report: str,
    days: int,
    by: tuple[str, ...],
    shape: type[Page[_Bucket[Item]]],
) -> Iterator[tuple[int, Item]]:
    for window in order.windows(days):
        query: dict[str, Any] = {
            "start_time": window[0] // 1000,
            "end_time": window[1] // 1000,
            "bucket_width": "1d",
            "limit": days,
            "group_by[]": by,
        }
        for page in client.pages(f"/v1/organization/{report}", query, shape):
            for bucket in page.data:
                if day_ms := bucket_day(bucket.start_time * 1000, bucket.end_time * 1000, window):
                    yield from ((day_ms, row) for row in bucket.results)


def _cost_line(day_ms: int, row: _Cost) -> BillLine:
    meaning = openai_item(row.line_item, row.model, row.token_type)
    return meaning.line(
        start_ms=day_ms,
        end_ms=day_ms + DAY_MS,
        item=row.line_item or "(no line item)",
        quantity=_tokens(row) if is_token_kind(meaning.kind or "") else None,
        cost_nanos=row.amount.nanos(),
        list_nanos=row.list_amount.nanos() if row.list_amount else None,
        project=row.project_id,
    )


def _tokens(row: _Cost) -> int | None:
    if row.quantity is None or row.quantity_unit not in _TOKENS_IN:
        return None
    return round(checked(row.quantity) * _TOKENS_IN[row.quantity_unit])


def _count_lines(client: Client, order: Order, report: str) -> Iterator[BillLine]:
    by = ("model", "project_id", *_USAGE_REPORTS[report])
    shape = Page[_Bucket[dict[str, Any]]]
    for day_ms, row in _rows(client, order, f"usage/{report}", _USAGE_DAYS, by, shape):
        requests = None
        if report == "web_search_calls":  # Its model requests are among the completions.
            counts = {"web_search": count(row, "num_requests")}
        else:
            counts = openai_counts(row | {"output_tokens": 0} if report == "embeddings" else row)
            if row.get("num_model_requests") is not None:
                requests = count(row, "num_model_requests")
        group = msgspec.convert(row, _Group)
        tier = tier_of(group.service_tier, is_batch=row.get("batch") is True)
        meaning = Meaning(model=group.model, tier=tier)
        yield from count_lines(day_ms, report, meaning, counts, requests, group.project_id)
