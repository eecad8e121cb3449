"""The bills of Gemini and Vertex AI: the billing export in BigQuery, and the console's report.

`google_export.py` interprets the export's rows and the names of SKUs.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Any

from msgspec.structs import replace

from tokenbook.config.settings import is_loopback
from tokenbook.model.errors import InputError
from tokenbook.model.periods import DAY_MS, from_ms, to_ms
from tokenbook.model.usage import is_token_kind
from tokenbook.providers.bills import Bill, billing_day
from tokenbook.reconcile.currencies import USD, minor_places
from tokenbook.reconcile.providers import base, google_export
from tokenbook.reconcile.providers.base import BillRequest, FetchFailed, NoBillSource
from tokenbook.reconcile.providers.google_export import classify_sku, provider_of_service
from tokenbook.reconcile.providers.items import ItemType
from tokenbook.reconcile.tables.entries import BillBuilder, BillEntry, export_rows
from tokenbook.reconcile.tables.grid import FileRow
from tokenbook.reconcile.tables.table import BillTable, column_key, non_total_indexes, quote_names
from tokenbook.reconcile.tables.values import enclosing_days

# Roughly how long usage takes to reach the export.
_EXPORT_LAG_MS = DAY_MS
_REQUEST_SECONDS, _RETRY_SECONDS, _QUERY_SECONDS = 60, 30, 300
# The export's amounts are floats, so they are cast to exact numbers before they are summed.
_ROWS_SQL = """
SELECT
    service.id AS service_id, service.description AS service_description,
    sku.description AS sku_description, project.id AS project_id,
    TIMESTAMP_TRUNC(usage_start_time, DAY, 'America/Los_Angeles') AS usage_start_time,
    cost_type, currency, invoice.month AS invoice_month,
    CAST(currency_conversion_rate AS NUMERIC) AS currency_conversion_rate,
    SUM(CAST(cost AS NUMERIC)) AS cost,
    SUM(CAST(usage.amount AS BIGNUMERIC)) AS usage_amount,
    SUM((SELECT SUM(CAST(credit.amount AS NUMERIC)) FROM UNNEST(credits) AS credit)) AS credits
FROM `{table}` AS billed
WHERE billed.usage_start_time >= @start_time AND billed.usage_start_time < @end_time
    AND (service.id = @service_id OR REGEXP_CONTAINS(LOWER(service.description), @service_name))
GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9
"""
_EXTENT_SQL = (
    "SELECT MIN(usage_start_time) AS earliest, MAX(usage_start_time) AS latest FROM `{table}`"
)
_SINGLE_TOKEN_UNITS = (None, "count", "token", "tokens")
_SERVICE_TITLE = "Service description"

_RunQuery = Callable[[str, dict[str, str | datetime]], list[dict[str, Any]]]


def _fetch(request: BillRequest) -> list[Bill]:
    account, provider = request.account, request.account.provider.name
    # The settings allow only a table's name here, so it is safe to put in SQL.
    if not (table := request.settings.bigquery_table):
        raise NoBillSource(request, f"Set `bigquery_table` under [providers.{account.path_name}]")
    service_id, service_name = google_export.SERVICES[provider]
    start, end = map(from_ms, request.period)
    job_project = request.settings.bigquery_project or table.rsplit(".", 2)[0]
    with _open_bigquery(table, job_project, request.url) as run_query:
        # The export has no rows from before it was turned on. Those days are unknown, not free.
        (extent,) = run_query(_EXTENT_SQL, {})
        if extent["earliest"] is None or extent["earliest"] >= end:
            problem = f"{table} has no rows up to {request.until}"
            raise FetchFailed(f"{problem}. Use --file for those days")
        service = {"service_id": service_id, "service_name": service_name}
        rows = run_query(_ROWS_SQL, {"start_time": start, "end_time": end, **service})
    first, last = (billing_day(provider, to_ms(extent[edge])) for edge in ("earliest", "latest"))
    builder = request.builder("Google's billing export", request.started_ms - _EXPORT_LAG_MS)
    days = max(request.since, first), request.until
    bill = google_export.bill_from_export_rows(rows, builder, days)
    notes = list(bill.notes)
    if first > request.since:
        notes.append(f"The export begins on {first}, so earlier days are unknown.")
    if last < billing_day(provider, (bill.open_from_ms or bill.end_ms) - 1):
        notes.append(f"The export has no rows after {last}: nothing was used, or it has stopped.")
    return [replace(bill, notes=tuple(notes))]


@contextmanager
def _open_bigquery(table: str, project: str, url: str | None) -> Iterator[_RunQuery]:
    try:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.credentials import AnonymousCredentials
        from google.auth.exceptions import GoogleAuthError
        from google.cloud import bigquery
        from google.cloud.bigquery.retry import DEFAULT_JOB_RETRY
    except ImportError:
        raise FetchFailed(
            "BigQuery's client is not installed. Install tokenbook with its `bigquery` extra, "
            "or export the table's rows and give them with --file"
        ) from None

    def run_query(sql: str, values: dict[str, str | datetime]) -> list[dict[str, Any]]:
        types = {n: "STRING" if isinstance(v, str) else "TIMESTAMP" for n, v in values.items()}
        parameters = [bigquery.ScalarQueryParameter(n, types[n], values[n]) for n in values]
        result = client.query_and_wait(
            sql.format(table=table),
            job_config=bigquery.QueryJobConfig(query_parameters=parameters),
            api_timeout=_REQUEST_SECONDS,
            wait_timeout=_QUERY_SECONDS,
            retry=bigquery.DEFAULT_RETRY.with_timeout(_RETRY_SECONDS),
            job_retry=DEFAULT_JOB_RETRY.with_timeout(_RETRY_SECONDS),
        )
        rows = [dict(row.items()) for row in result]
        if len(rows) != result.total_rows:
            raise FetchFailed(f"BigQuery returned {len(rows)} of {result.total_rows} rows")
        return rows

    # An emulator on this machine needs no credentials, so none are looked up or sent.
    anonymous: Any = AnonymousCredentials
    credentials = anonymous() if url and is_loopback(url) else None
    try:
        client = bigquery.Client(project, credentials, client_options={"api_endpoint": url})
        with closing(client):
            yield run_query
    except GoogleAuthError as error:
        raise FetchFailed(
            f"Google's credentials are missing or out of date ({type(error).__name__}). "
            "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
        ) from None
    except (GoogleAPIError, OSError) as error:
        cause = str(error).partition("\n")[0][:400].rstrip(".") or type(error).__name__
        raise FetchFailed(f"BigQuery did not return the rows of {table}: {cause}") from None


def _read_report(table: BillTable, builder: BillBuilder) -> Bill:
    """Read the CSV of the Reports page in Google Cloud's billing console."""
    provider, date_column = builder.provider, table.column("Date", "Month")
    column = table.column("Unrounded subtotal", "Subtotal") or 0
    rows = export_rows(table)
    currency = table.currency(rows, column) or USD
    values = table.numbers(rows, column, currency)
    roles = ["tax" if _is_tax_row(table, row) else "usage" for row in rows]
    kept = non_total_indexes(table, rows, values, date_column, minor_places(currency), roles)
    tax = sum((values[i] or Decimal(0) for i in kept if roles[i] == "tax"), Decimal(0))
    kept = [i for i in kept if roles[i] == "usage"]
    rows = [rows[i] for i in kept]
    amounts = table.require(rows, [values[i] for i in kept], column)
    if date_column is None:
        days = [table.hints.require_period("It is not grouped by date")] * len(rows)
    else:
        days = table.require(rows, table.days(rows, date_column, builder.zone), date_column)

    services = table.require(rows, table.texts(rows, _SERVICE_TITLE), table.column(_SERVICE_TITLE))
    with_ids = zip(services, table.texts(rows, "Service ID"), strict=True)
    other_services = {name for name, id_ in with_ids if provider_of_service(name, id_) != provider}
    if rows and other_services == set(services):
        raise InputError(f"It has no rows for {provider}, only for {quote_names(other_services)}.")
    skus, projects = table.texts(rows, "SKU description"), table.texts(rows, "Project ID")
    is_own, notes = builder.match_projects(projects, table.texts(rows, "Project name"))
    if other_services:
        notes.append(f"Rows of other services were left out: {quote_names(other_services)}.")

    list_amounts = table.numbers(rows, table.column("List cost", "Cost"), currency)
    savings = table.numbers(rows, table.column("Other savings", "Promotions and others"), currency)
    counts = table.numbers(rows, table.column("Usage amount"), whole=True)
    units = table.keywords(rows, "Usage unit")
    entries, classify, spans = [], cache(classify_sku), builder.spans_ms(days)
    for i, service in enumerate(services):
        if not is_own[i] or service in other_services:
            continue
        item, count = skus[i] or service, counts[i]
        item_type = classify(item, None, service)
        has_tokens = is_token_kind(item_type.kind or "") and units[i] in _SINGLE_TOKEN_UNITS
        quantity = int(count) if has_tokens and count is not None and not count % 1 else None
        # The subtotal is net of credits, which get a line of their own.
        credit = min(savings[i] or Decimal(0), Decimal(0))
        line = item_type.line(spans[i], item, quantity=quantity, project=projects[i])
        entries.append(BillEntry(line, amounts[i] - credit, list_amounts[i]))
        if credit:
            line = ItemType("credit").line(spans[i], "Other savings", project=projects[i])
            entries.append(BillEntry(line, credit))
    if tax and (other_services or not all(is_own)):
        notes.append(f"Tax of {tax:,f} {currency} was left out, as it is for those rows too.")
    elif tax and rows:
        line = ItemType("tax").line(builder.span_ms(enclosing_days(days)), "Tax")
        entries.append(BillEntry(line, tax))
    return builder.build(entries, days, table.notes + notes, currency)


def _is_tax_row(table: BillTable, row: FileRow) -> bool:
    """Tax is in the report's footer, between the subtotal and the total."""
    is_footer = not row.at(table.column(_SERVICE_TITLE))
    return is_footer and any(column_key(cell) in ("tax", "taxes") for cell in row.cells)


_REPORT_LAYOUT = base.FileLayout(
    "Google's billing report", (_SERVICE_TITLE, "Unrounded subtotal|Subtotal"), _read_report
)
_CLOUD_BILLING = base.ProviderBilling(
    fetch=_fetch,
    api_reports_tax=True,
    layouts=(_REPORT_LAYOUT, google_export.EXPORT_LAYOUT),
    export_hint="the CSV of Billing > Reports in the Google Cloud console, grouped by date and SKU",
    export_lag_ms=_EXPORT_LAG_MS,
)
GEMINI_BILLING = replace(
    _CLOUD_BILLING,
    sells_only_own_models=True,
    is_own_service=lambda name: provider_of_service(name) == "gemini",
)
VERTEX_BILLING = replace(
    _CLOUD_BILLING,
    prepaid_tiers=("provisioned_throughput",),
    is_own_service=lambda name: provider_of_service(name) == "vertex",
)
