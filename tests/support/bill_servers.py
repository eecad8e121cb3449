"""The providers' billing APIs on loopback, with their documented paging, limits, units and errors.

    with BillServer(openai=[Billed(day, "gpt-5.4", "input", 1_000_000, "2.5")]) as server:
        ...  # Give `server.url` as `bills_url`, and set ADMIN_KEYS in the environment.

`google` holds rows as the export has them, which `google_row` makes; its table is TABLE.
Nothing here uses tokenbook.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from urllib.parse import parse_qs, urlsplit

from tests.support.bigquery_server import TABLE, BigQuery, google_row
from tests.support.provider import Provider

__all__ = ["ADMIN_KEYS", "TABLE", "BillServer", "Billed", "google_row"]

ADMIN_KEYS = {"OPENAI_ADMIN_KEY": "sk-admin-made-up", "ANTHROPIC_ADMIN_KEY": "sk-ant-admin-made-up"}
DAY = timedelta(days=1)
# For each kind of token: OpenAI's token type and line item, and Anthropic's token type.
TOKENS = {
    "input": ("input", "input", "uncached_input_tokens"),
    "cache_read": ("input_cached", "cached input", "cache_read_input_tokens"),
    "cache_write": (
        "input_cache_write_30m",
        "cache writes",
        "cache_creation.ephemeral_5m_input_tokens",
    ),
    "cache_write_12h": ("input_cache_write_12h", "cache writes 12h", None),
    "cache_write_1h": (None, None, "cache_creation.ephemeral_1h_input_tokens"),
    "output": ("output", "output", "output_tokens"),
}


@dataclass(frozen=True)
class Billed:
    """What OpenAI or Anthropic billed on one UTC day for one thing."""

    day: date
    model: str | None
    # A key of TOKENS, `web_search`, or the provider's name for anything else (`code_execution`).
    kind: str
    quantity: int
    usd: Decimal | str
    tier: str = "standard"
    project: str | None = None
    requests: int = 0
    list_usd: Decimal | str | None = None
    product: str | None = "messages_api"


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class BillServer(Provider):
    def __init__(self, openai=(), anthropic=(), google=(), page_size=1000):
        super().__init__()
        self.openai, self.anthropic = list(openai), list(anthropic)
        self.bigquery = BigQuery(google)
        # Pages hold no more than this, whatever `limit` asks for.
        self.page_size = page_size
        self.has_empty_first_page = False
        self.refreshed_at = datetime.now(UTC)
        self._failures = []
        self.answer = self._answer

    def fail(self, status, path="", page=1, times=1000, retry_after="0"):
        """Answer so, for paths that end in `path`, on their first page or on a later one."""
        headers = [("retry-after", retry_after)] if retry_after else []
        self._failures += [(path, page > 1, status, headers)] * times

    def recover(self):
        self._failures.clear()

    def _answer(self, visit):
        url = urlsplit(visit.path)
        query, headers = parse_qs(url.query), []
        try:
            for failure in self._failures:
                if url.path.endswith(failure[0]) and failure[1] == bool(
                    {"page", "pageToken"} & {*query}
                ):
                    self._failures.remove(failure)
                    headers = failure[3]
                    raise Refusal(failure[2], "Planned failure.")
            visit.reply(_with_plain_numbers(self._report(visit, url.path, query)))
        except Refusal as refusal:
            error = {"code": refusal.status, "message": refusal.message}
            visit.reply({"error": error}, refusal.status, headers)

    def _report(self, visit, path, query):
        family, report = re.fullmatch(r"/(v1/organizations?|bigquery|)/?(.*)", path).groups()
        if family == "bigquery":
            found = self.bigquery.answer(visit, query, self.page_size)
            return _require(found, 404, "Not found: Table")
        _require(family, 404, "Not found.")
        is_openai = family == "v1/organization"
        sent = visit.headers.get("authorization" if is_openai else "x-api-key")
        openai_key, anthropic_key = ADMIN_KEYS.values()
        wanted = f"Bearer {openai_key}" if is_openai else anthropic_key
        _require(sent == wanted, 401, f"Incorrect API key provided: {sent}")
        if is_openai:
            return self._openai(report, query)
        _require(visit.headers.get("anthropic-version"), 400, "anthropic-version is required")
        start, end = (
            datetime.fromisoformat(query[edge][0]) for edge in ("starting_at", "ending_at")
        )
        if report.startswith("analytics/"):
            _require(
                visit.headers.get("anthropic-beta") == "analytics-usage-cost-2026-08-24", 404, ""
            )
            return self._analytics(report, query, start, end)
        knows_speed = visit.headers.get("anthropic-beta") == "fast-mode-2026-02-01"
        _require(knows_speed or "speed" not in query.get("group_by[]", []), 400, "Invalid group_by")
        return self._legacy(report, query, start, end)

    def _page(self, items, query, default, most):
        limit = int(query.get("limit", [default])[0])
        _require(1 <= limit <= most, 400, f"limit must be from 1 to {most}")
        start = int(query.get("page", ["page_0"])[0].removeprefix("page_"))
        is_empty = self.has_empty_first_page and "page" not in query
        end = start if is_empty else start + min(limit, self.page_size)
        has_more = end < len(items)
        cursor = f"page_{end}" if has_more else None
        return {"data": items[start:end], "has_more": has_more, "next_page": cursor}

    def _openai(self, report, query):
        start, end = (
            datetime.fromtimestamp(int(query[edge][0]), UTC) for edge in ("start_time", "end_time")
        )
        by = query.get("group_by[]", [])
        buckets = [
            {
                "start_time": int(day.timestamp()),
                "end_time": int((day + DAY).timestamp()),
                "results": _openai_costs(billed, by)
                if report == "costs"
                else _openai_usage(report, billed, by),
            }
            for day, billed in _days(self.openai, start, end)
        ]
        return self._page(buckets, query, 7, 180 if report == "costs" else 31)

    def _legacy(self, report, query, start, end):
        by, buckets = query.get("group_by[]", []), []
        for day, everything in _days(self.anthropic, start, end):
            billed = [item for item in everything if item.product != "chat"]
            if report == "cost_report":
                _require({*by} <= {"description", "workspace_id"}, 400, "Invalid group_by")
                parts = ["model", "cost_type", "token_type", "service_tier"] * ("description" in by)
                groups = _grouped(
                    [i for i in billed if i.tier != "priority"], _anthropic_fields, by + parts
                )
                results = [fields | _cents(items, "amount") for fields, items in groups]
            else:
                groups = _grouped(filter(_is_counted, billed), _anthropic_fields, by)
                results = [fields | _anthropic_usage(items) for fields, items in groups]
            buckets.append(_span(day) | {"results": results})
        return self._page(buckets, query, 7, 31)

    def _analytics(self, report, query, start, end):
        by, products, rows = query.get("group_by[]", []), query.get("products[]"), []
        _require(start.year >= 2026 and end - start <= 31 * DAY, 400, "The range is not allowed")
        _require(len({*by} - {"cost_type", "token_type"}) <= 5, 400, "Too many dimensions")
        _require(query.get("time_bucket_width") == ["1d"], 400, "This server has only days")
        for day, everything in _days(self.anthropic, start, end):
            billed = [item for item in everything if not products or item.product in products]
            for fields, items in _grouped(billed, _anthropic_fields, by):
                usage = _anthropic_usage(items) | {"requests": sum(i.requests for i in items)}
                cost = _cents(items, "amount") | _cents(items, "list_amount")
                figures = {"cost": cost} if report == "analytics/cost" else {"usage": usage}
                rows.append(_span(day) | {"group": fields} | figures)
        refreshed = {"data_refreshed_at": self.refreshed_at.isoformat()}
        return self._page(rows[::-1], query, 20, 1000) | refreshed


def _require(value, status, message):
    if not value:
        raise Refusal(status, message)
    return value


def _with_plain_numbers(reply):
    """JSON in which a Decimal is a number with all of its digits."""
    return re.sub(r'"<(\S+?)>"', r"\1", json.dumps(reply, default=lambda number: f"<{number}>"))


def _days(billed, start, end):
    days = (start + number * DAY for number in range((end - start).days))
    return [(day, [item for item in billed if item.day == day.date()]) for day in days]


def _grouped(billed, fields_of, by):
    """What was not grouped by is null."""
    groups = defaultdict(list)
    for item in billed:
        fields = fields_of(item).items()
        groups[tuple((name, value if name in by else None) for name, value in fields)].append(item)
    return [(dict(fields), items) for fields, items in groups.items()]


def _total(items, kind):
    return sum(item.quantity for item in items if item.kind == kind)


def _dollars(items, is_list=False):
    return sum(Decimal(item.list_usd if is_list and item.list_usd else item.usd) for item in items)


def _is_counted(item):
    return item.kind in TOKENS or item.kind == "web_search"


def _openai_fields(item):
    line_item, token_type = item.kind.replace("web_search", "web search tool calls"), None
    if item.kind in TOKENS:
        prefix = "" if item.tier == "standard" else f"{item.tier} | "
        token_type, line_item = (
            TOKENS[item.kind][0],
            f"{prefix}{item.model}, {TOKENS[item.kind][1]}",
        )
    return {
        "line_item": line_item,
        "model": item.model,
        "token_type": token_type,
        "project_id": item.project,
        "batch": item.tier == "batch",
        "service_tier": "default" if item.tier in ("standard", "batch") else item.tier,
    }


def _openai_costs(billed, by):
    parts = ["model", "token_type"] * ("line_item" in by)
    return [
        fields
        | {
            "amount": {"value": _dollars(items), "currency": "usd"},
            "list_amount": {"value": _dollars(items, is_list=True), "currency": "usd"},
            "quantity": sum(item.quantity for item in items) if parts else None,
            "quantity_unit": "tokens" if fields["token_type"] else None,
        }
        for fields, items in _grouped(billed, _openai_fields, by + parts)
    ]


def _openai_usage(report, billed, by):
    def report_of(item):
        if item.kind == "web_search":
            return "usage/web_search_calls"
        return "usage/embeddings" if "embedding" in item.model else "usage/completions"

    rows, counted = [], [item for item in billed if _is_counted(item) and report_of(item) == report]
    for fields, items in _grouped(counted, _openai_fields, by):
        short, long = _total(items, "cache_write"), _total(items, "cache_write_12h")
        fresh, cached = _total(items, "input"), _total(items, "cache_read")
        counts = {
            "usage/web_search_calls": {"num_requests": _total(items, "web_search")},
            "usage/embeddings": {"input_tokens": fresh},
            "usage/completions": {
                "input_tokens": fresh + cached + short + long,
                "input_uncached_tokens": fresh,
                "input_cached_tokens": cached,
                "input_cache_write_tokens": short + long,
                "input_cache_write_30m_tokens": short,
                "input_cache_write_12h_tokens": long,
                "output_tokens": _total(items, "output"),
            },
        }[report]
        rows.append(fields | counts | {"num_model_requests": sum(item.requests for item in items)})
    return rows


def _span(day):
    return {
        "starting_at": f"{day:%Y-%m-%d}T00:00:00Z",
        "ending_at": f"{day + DAY:%Y-%m-%d}T00:00:00Z",
    }


def _anthropic_fields(item):
    token_type = TOKENS[item.kind][2] if item.kind in TOKENS else None
    return {
        "description": f"{item.model} Usage - {token_type}" if token_type else f"{item.kind} Usage",
        "model": item.model,
        "cost_type": "tokens" if token_type else item.kind,
        "token_type": token_type,
        "service_tier": "standard" if item.tier == "fast" else item.tier,
        "speed": "fast" if item.tier == "fast" else "standard",
        "workspace_id": item.project,
        "product": None if item.kind == "code_execution" else item.product,
    }


def _cents(items, name):
    return {name: f"{_dollars(items, name == 'list_amount') * 100:f}", "currency": "USD"}


def _anthropic_usage(items):
    return {
        "uncached_input_tokens": _total(items, "input"),
        "cache_read_input_tokens": _total(items, "cache_read"),
        "cache_creation": {
            "ephemeral_5m_input_tokens": _total(items, "cache_write"),
            "ephemeral_1h_input_tokens": _total(items, "cache_write_1h"),
        },
        "output_tokens": _total(items, "output"),
        "server_tool_use": {"web_search_requests": _total(items, "web_search")},
    }
