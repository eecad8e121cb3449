"""OpenRouter's activity file, which has one row for each call."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import compress
from typing import Any

import msgspec

from tokenbook.model.errors import InputError, count_text
from tokenbook.model.money import to_nanos
from tokenbook.model.periods import DAY_MS, HOUR_MS, from_ms, parse_call_time_ms
from tokenbook.providers.bills import Bill, BilledCall
from tokenbook.providers.registry import unwrapped_name
from tokenbook.reconcile.providers.base import ProviderBilling, StreamLayout
from tokenbook.reconcile.providers.items import ItemType
from tokenbook.reconcile.tables.entries import BillBuilder, BillEntry
from tokenbook.tables.currencies import USD
from tokenbook.tables.hints import DayRange
from tokenbook.tables.stream import NULLS, TableStream
from tokenbook.tables.values import iso_time_ms

_TEXTS = (
    *("model_permaslug", "provider_name", "variant", "user", "app_name", "api_key_name"),
    "finish_reason_normalized",
)
_COSTS = ("cost_total", "byok_usage_inference")
_COUNTS = (
    *("tokens_prompt", "tokens_cached", "tokens_completion", "tokens_reasoning"),
    *("generation_time_ms", "time_to_first_token_ms"),
)
_FLAGS = ("cancelled", "streamed")
# A bill keeps each call's id, so unlike a cloud bill it grows with its file.
_MAX_BILLED_CALLS = 1_000_000
_ID_TIME = re.compile(r"gen-(?:[a-z]+-)?(\d{10})-")


class Activity(msgspec.Struct, frozen=True, gc=False):
    """One call. A field is None if its cell is empty or the file has no such column."""

    generation_id: str
    time_ms: int
    # A dated name, such as openai/gpt-5.6-luna-20260709.
    model: str | None
    # The provider behind OpenRouter that served the call.
    host: str | None
    variant: str | None
    user: str | None
    app: str | None
    key_name: str | None
    finish_reason: str | None
    # What OpenRouter charged, in dollars, with caching and searches.
    cost: Decimal | None
    # What the host charged to the user's own key. It is not part of `cost`.
    byok_cost: Decimal | None
    # Includes the cached tokens. Cache writes have no count.
    prompt_tokens: int | None
    cached_tokens: int | None
    # Includes the reasoning tokens.
    completion_tokens: int | None
    reasoning_tokens: int | None
    generation_ms: int | None
    first_token_ms: int | None
    cancelled: bool
    streamed: bool


def activity_rows(table: TableStream) -> Iterator[Activity]:
    """Yield the calls. A total or a note that someone added to the file is skipped."""
    id_column, time_column = table.column("generation_id"), table.column("created_at")
    texts, costs, counts, flags = (
        list(map(table.column, titles)) for titles in (_TEXTS, _COSTS, _COUNTS, _FLAGS)
    )
    read_time = table.time_reader(time_column)
    readers: list[Callable[[str], Any]] = [
        *(lambda text: None if text in NULLS else text for _ in texts),
        *(table.number_reader(column, *costs) for column in costs),
        *map(table.count_reader, counts),
        *(lambda text: text.lower() in ("true", "1", "yes") for _ in flags),
    ]
    for id_, created, *cells in table.rows(
        [id_column, time_column, *texts, *costs, *counts, *flags]
    ):
        if not id_.startswith("gen-") and not created[:1].isdigit() and cells[0] in NULLS:
            continue
        if id_ in NULLS:
            raise table.error("it is empty. Use the file as it was exported.", id_column)
        # Excel shows these times as minutes and seconds and saves only that, but ids hold the time.
        time_ms = iso_time_ms(created) or _id_time_ms(id_) or read_time(created)
        values = [read(cell) for read, cell in zip(readers, cells, strict=True)]
        if table.currencies - {"$", "USD"}:
            raise table.error("its costs are not in US dollars. Use the file as it was exported.")
        yield Activity(id_, time_ms, *values)


def _id_time_ms(generation_id: str) -> int | None:
    match = _ID_TIME.match(generation_id)
    return parse_call_time_ms(int(match[1])) if match else None


def _read_bill(tables: Iterable[TableStream], builder: BillBuilder) -> tuple[Bill, list[DayRange]]:
    """Make a line for each day, model and key. A call that is in two files counts once."""
    if builder.hints.currency not in (None, USD):
        raise InputError("OpenRouter's activity is in US dollars. Leave out --currency.")
    groups: defaultdict[tuple[int, str | None, str | None], list[BilledCall]] = defaultdict(list)
    seen: set[str] = set()
    file_days, byok_cost, repeats = [], Decimal(0), 0
    for table in tables:
        days = set()
        for call in activity_rows(table):
            if call.cost is None:
                raise table.error(
                    "it is empty. Use the file as it was exported.", table.column("cost_total")
                )
            days.add(day := call.time_ms // DAY_MS)
            if call.generation_id in seen:
                repeats += 1
                continue
            seen.add(call.generation_id)
            if len(seen) > _MAX_BILLED_CALLS:
                raise InputError(
                    f"It has more than {_MAX_BILLED_CALLS:,} calls. Export fewer days."
                )
            byok_cost += call.byok_cost or 0
            billed = BilledCall(call.generation_id, call.time_ms, to_nanos(call.cost))
            groups[day, call.model, call.key_name].append(billed)
        if days:
            first, after = (from_ms(day * DAY_MS).date() for day in (min(days), max(days) + 1))
            file_days.append((first, after))
    is_own, notes = builder.match_projects([key_name for _, _, key_name in groups])
    entries = [
        BillEntry(
            ItemType(model=model).line(
                (day * DAY_MS, (day + 1) * DAY_MS),
                model or "Usage",
                requests=len(calls),
                cost_nanos=sum(call.cost_nanos for call in calls),
                api_key=key_name,
                calls=tuple(calls),
            )
        )
        for (day, model, key_name), calls in compress(groups.items(), is_own)
    ]
    if repeats:
        notes.append(f"Left out as repeats of earlier rows: {count_text(repeats)}.")
    if byok_cost:
        notes.append(f"Left out as billed by other providers to your own keys: ${byok_cost:,f}.")
    entries.sort(key=lambda entry: entry.line.start_ms)
    return builder.build(entries, file_days, notes), file_days


_LAYOUT = StreamLayout("OpenRouter's activity file", ("generation_id", "cost_total"), _read_bill)
BILLING = ProviderBilling(
    stream_layouts=(_LAYOUT,),
    export_hint="the CSV that the Activity page at openrouter.ai exports",
    export_lag_ms=HOUR_MS,
    base_model_name=unwrapped_name,
)
