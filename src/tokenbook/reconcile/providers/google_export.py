"""Rows of Google Cloud's billing export, from BigQuery or a file, as a bill in Pacific days."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, date, datetime
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any

import msgspec

from tokenbook.model.errors import InputError
from tokenbook.model.money import EXACT_JSON, NANOS_PER_USD, usd
from tokenbook.model.periods import DAY_MS, now_ms, parse_call_time_ms
from tokenbook.model.usage import is_token_kind
from tokenbook.providers.bills import (
    Bill,
    BillLine,
    billing_day,
    billing_period,
    covers_project,
    first_unfinished_ms,
)
from tokenbook.reconcile.providers.items import Meaning, google_item, google_provider

# About how long usage takes to reach the export.
LAG_MS = DAY_MS

Row = Mapping[str, Any]
_NAMES = {"service.id", "service.description", "sku.description", "project.id", "cost_type"}


class _Key(msgspec.Struct, frozen=True):
    day: date
    item: str
    meaning: Meaning
    project: str | None
    currency: str
    invoice_month: str | None


class _Sum(msgspec.Struct):
    """Exact until the day's line is made, so that hourly rows are rounded once."""

    amount: Fraction = Fraction(0)
    dollars: Fraction = Fraction(0)
    quantity: Fraction | None = Fraction(0)

    def add(self, amount: Fraction, rate: Fraction, quantity: Fraction | None) -> None:
        self.amount += amount
        self.dollars += amount / rate
        self.quantity = (
            None if quantity is None or self.quantity is None else self.quantity + quantity
        )


def bill_from_export_rows(
    rows: Iterable[Row],
    *,
    provider: str,
    account: str,
    source: str,
    projects: Collection[str] = (),
    except_projects: Collection[str] = (),
    days: tuple[date, date] | None = None,
    obtained_ms: int | None = None,
) -> Bill:
    """The bill of `gemini` or `vertex`, for `days` (both included) or else those of the rows.

    A row is nested as in the export, or flat, with names such as `sku.description` or
    `sku_description`. `credits` is a list, its JSON text, or the sum of its amounts.
    """
    sums: defaultdict[_Key, _Sum] = defaultdict(_Sum)
    remarks: Counter[str] = Counter()
    seen: set[date] = set()
    for number, row in enumerate(rows, 1):
        try:
            day = billing_day(provider, _start_ms(row))
            if days and not days[0] <= day <= days[1]:
                continue
            seen.add(day)
            if reason := _why_left_out(row, provider, projects, except_projects):
                remarks[f"Rows {reason} were left out"] += 1
            else:
                _add(sums, row, day)
                remarks.update(_remarks(row, day))
        except ValueError as error:
            raise InputError(f"{source}, row {number}: {error}.") from None
    if not days and not sums:
        why = "".join(f" {remark}." for remark in remarks)
        raise InputError(f"{source} has no rows for {provider}.{why}")
    start_ms, end_ms = billing_period(provider, *(days or (min(seen), max(seen))))
    obtained_ms = now_ms() if obtained_ms is None else obtained_ms
    return Bill(
        provider=provider,
        account=account,
        holds="costs",
        source=source,
        start_ms=start_ms,
        end_ms=end_ms,
        lines=tuple(_line(provider, key, sums[key]) for key in sorted(sums, key=lambda k: k.day)),
        obtained_ms=obtained_ms,
        open_from_ms=first_unfinished_ms(provider, obtained_ms - LAG_MS, start_ms, end_ms),
        notes=tuple(f"{remark} ({count})." for remark, count in remarks.items()),
    )


def _field(row: Row, name: str) -> Any:
    outer, _, inner = name.partition(".")
    if inner and isinstance(nested := row.get(outer), Mapping):
        value = nested.get(inner)
    else:
        value = row.get(name, row.get(name.replace(".", "_")))
    if name in _NAMES and not isinstance(value, str | None):
        raise ValueError(f"`{name}` is not text")
    return None if value == "" else value


def _required(row: Row, name: str) -> Any:
    if (value := _field(row, name)) is None:
        raise ValueError(f"it has no `{name}`")
    return value


def _number(value: object, name: str) -> Fraction:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite() or (number and abs(number.adjusted()) > 400):
        raise ValueError(f"`{name}` is {value!r}, which is not a plain number")
    return Fraction(number) if number else Fraction(0)


def _start_ms(row: Row) -> int:
    value = written = _required(row, "usage_start_time")
    if isinstance(value, str) and ":" in value:
        value = datetime.fromisoformat(value.strip().removesuffix(" UTC"))
    if isinstance(value, datetime) and not value.tzinfo:
        value = value.replace(tzinfo=UTC)  # As all of BigQuery's timestamps are.
    if (time_ms := parse_call_time_ms(value)) is None:
        raise ValueError(f"`usage_start_time` is {written!r}, not like 2026-12-31 03:00:00 UTC")
    return time_ms


def _why_left_out(
    row: Row, provider: str, projects: Collection[str], except_projects: Collection[str]
) -> str | None:
    service_id = _field(row, "service.id")
    service = (_field if service_id else _required)(row, "service.description")
    if google_provider(service, service_id) != provider:
        return "of other services"
    project = _field(row, "project.id")
    if covers_project(project, projects, except_projects):
        return None
    return "of other projects" if project else "that name no project"


def _rate(row: Row, currency: str) -> Fraction:
    if currency == "USD":
        return Fraction(1)
    name = "currency_conversion_rate"
    if (rate := _number(_required(row, name), name)) <= 0:
        raise ValueError(f"`{name}` must be above 0 to turn {currency} into dollars")
    return rate


def _credits(row: Row) -> list[tuple[str, Fraction]]:
    credits = _field(row, "credits")
    if isinstance(credits, str) and credits.lstrip().startswith("["):
        credits = EXACT_JSON.decode(credits)
    if not isinstance(credits, list):
        credits = [] if credits is None else [{"amount": credits}]
    if not all(isinstance(credit, Mapping) for credit in credits):
        raise ValueError("`credits` is not a list of records")
    return [
        (str(credit.get("name") or "Credits"), _number(credit.get("amount"), "credits.amount"))
        for credit in credits
    ]


def _add(sums: defaultdict[_Key, _Sum], row: Row, day: date) -> None:
    service = _field(row, "service.description")
    item = str(_field(row, "sku.description") or service)
    meaning = google_item(item, _field(row, "cost_type"), service)
    currency, project = str(_required(row, "currency")).upper(), _field(row, "project.id")
    rate, used = _rate(row, currency), _field(row, "usage.amount")
    month = _other_invoice_month(row, day)
    is_counted = used is not None and is_token_kind(meaning.kind or "")
    sums[_Key(day, item, meaning, project, currency, month)].add(
        _number(_required(row, "cost"), "cost"),
        rate,
        _number(used, "usage.amount") if is_counted else None,
    )
    for name, amount in _credits(row):
        if amount:
            sums[_Key(day, name, Meaning("credit"), project, currency, month)].add(
                amount, rate, None
            )


def _other_invoice_month(row: Row, day: date) -> str | None:
    """Usage that is reported late goes on the next invoice."""
    written = _field(row, "invoice.month")
    if written is None:
        return None
    if not (found := re.fullmatch(r"(2\d{3})-?(0[1-9]|1[0-2])(\.0)?", str(written).strip())):
        raise ValueError(f"`invoice.month` is {written!r}, not like 202612")
    month = f"{found[1]}-{found[2]}"
    return None if month == f"{day:%Y-%m}" else month


def _remarks(row: Row, day: date) -> list[str]:
    remarks = [] if "credits" in row else ["Rows with no `credits` are taken before any credits"]
    if month := _other_invoice_month(row, day):
        remarks.append(f"Rows used in {day:%Y-%m} are counted there, but are on invoice {month}")
    return remarks


def _line(provider: str, key: _Key, total: _Sum) -> BillLine:
    start_ms, end_ms = billing_period(provider, key.day, key.day)
    quantity, is_foreign = total.quantity, key.currency != "USD"
    return key.meaning.line(
        start_ms=start_ms,
        end_ms=end_ms,
        item=key.item,
        # A fraction shows that the unit is not single tokens.
        quantity=int(quantity) if quantity is not None and quantity.denominator == 1 else None,
        cost_nanos=round(total.dollars * NANOS_PER_USD),
        currency=key.currency if is_foreign else None,
        amount=usd(round(total.amount * NANOS_PER_USD)) if is_foreign else None,
        project=key.project,
        invoice_month=key.invoice_month,
    )
