"""Google Cloud's billing export, read from BigQuery with Google's own client."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from tokenbook.config.settings import is_loopback
from tokenbook.model.periods import from_ms, to_ms
from tokenbook.providers.bills import Bill, billing_day
from tokenbook.reconcile.providers.base import FetchFailed, Order
from tokenbook.reconcile.providers.google_export import bill_from_export_rows
from tokenbook.reconcile.providers.items import GOOGLE_SERVICES

_REQUEST_SECONDS, _RETRY_SECONDS, _QUERY_SECONDS = 60, 30, 300
# The export's amounts are floats, so they are made exact before they are added up.
_ROWS = """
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
_EXTENT = "SELECT MIN(usage_start_time) AS earliest, MAX(usage_start_time) AS latest FROM `{table}`"

_Run = Callable[[str, dict[str, str | datetime]], list[dict[str, Any]]]


def fetch(order: Order, table: str, job_project: str | None, url: str | None) -> list[Bill]:
    """`table` has passed the settings' check, so it holds nothing but a name."""
    account, provider = order.account, order.account.provider.name
    service_id, service_name = GOOGLE_SERVICES[provider]
    start, end = map(from_ms, order.period)
    with _queries(table, job_project or table.rsplit(".", 2)[0], url) as run:
        # An export has nothing from before it was turned on, and those days were not free.
        (extent,) = run(_EXTENT, {})
        if extent["earliest"] is None or extent["earliest"] >= end:
            raise FetchFailed(f"{table} has no rows up to {order.until}. Use --file for those days")
        service = {"service_id": service_id, "service_name": service_name}
        rows = run(_ROWS, {"start_time": start, "end_time": end, **service})
    first, last = (billing_day(provider, to_ms(extent[edge])) for edge in ("earliest", "latest"))
    bill = bill_from_export_rows(
        rows,
        provider=provider,
        account=account.name,
        source="Google's billing export",
        projects=account.settings.projects,
        except_projects=order.other_projects,
        days=(max(order.since, first), order.until),
        obtained_ms=order.asked_ms,
    )
    notes = list(bill.notes)
    if first > order.since:
        notes.append(f"The export begins on {first}, and says nothing of earlier days.")
    if last < billing_day(provider, (bill.open_from_ms or bill.end_ms) - 1):
        notes.append(f"The export has no rows after {last}: nothing was used, or it has stopped.")
    return [replace(bill, notes=tuple(notes))]


@contextmanager
def _queries(table: str, project: str, url: str | None) -> Iterator[_Run]:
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

    def run(sql: str, values: dict[str, str | datetime]) -> list[dict[str, Any]]:
        parameters = [
            bigquery.ScalarQueryParameter(
                name, "STRING" if isinstance(value, str) else "TIMESTAMP", value
            )
            for name, value in values.items()
        ]
        rows = client.query_and_wait(
            sql.format(table=table),
            job_config=bigquery.QueryJobConfig(query_parameters=parameters),
            api_timeout=_REQUEST_SECONDS,
            wait_timeout=_QUERY_SECONDS,
            retry=bigquery.DEFAULT_RETRY.with_timeout(_RETRY_SECONDS),
            job_retry=DEFAULT_JOB_RETRY.with_timeout(_RETRY_SECONDS),
        )
        found = [dict(row.items()) for row in rows]
        if len(found) != rows.total_rows:
            raise FetchFailed(f"BigQuery gave {len(found)} of {rows.total_rows} rows")
        return found

    # An emulator on this machine needs no credentials, so none are looked for or sent.
    anonymous: Any = AnonymousCredentials
    credentials = anonymous() if url and is_loopback(url) else None
    try:
        client = bigquery.Client(project, credentials, client_options={"api_endpoint": url})
        with closing(client):
            yield run
    except GoogleAuthError as error:
        raise FetchFailed(
            f"Google's credentials are missing or out of date ({type(error).__name__}). "
            "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
        ) from None
    except (GoogleAPIError, OSError) as error:
        cause = str(error).partition("\n")[0][:400].rstrip(".") or type(error).__name__
        raise FetchFailed(f"BigQuery did not give the rows of {table}: {cause}") from None
