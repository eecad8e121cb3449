"""The Statement and Margin pages, and the margins as a file."""

from typing import Any

from fastapi import Request, Response
from pydantic import Field

from tokenbook.render.margin import CSV_COLUMNS, csv_rows
from tokenbook.render.money import DisplayCurrency
from tokenbook.services.dashboard import month_end
from tokenbook.services.dashboard.selection import build_url
from tokenbook.tables.currencies import USD
from tokenbook.web.access import open_ledger, requires
from tokenbook.web.api import FromUrl, csv_response
from tokenbook.web.pages import router
from tokenbook.web.parameters import MAX_ROWS, PageParams
from tokenbook.web.rendering import page_url, render

_READ_ALL: dict[str, Any] = {"openapi_extra": requires("read_all")}


class MonthParams(PageParams):
    """What both pages take. An empty value means the default."""

    month: str = ""
    by: str = ""
    limit: int = Field(50, ge=1, le=MAX_ROWS)


class StatementPageParams(MonthParams):
    """The Statement page's parameters."""

    allocate: bool = True


class MarginPageParams(MonthParams):
    """The Margin page's parameters."""

    markup: str = ""
    search: str = Field("", max_length=200)
    download: bool = False


def _currency(request: Request) -> str:
    return page_url(request).get("currency") or USD


@router.get("/statement", **_READ_ALL)
def statement_page(request: Request, params: FromUrl[StatementPageParams]) -> Response:
    by = params.by or "feature"
    with open_ledger(request) as context:
        choice = month_end.choose_month(context, params.month, _currency(request))
        result = month_end.shown_statement(context, choice, by, params.allocate, params.limit)
    terms = {"by": by, "allocate": str(params.allocate).lower()}
    pairs = [*terms.items(), ("currency", choice.currency), ("rate", choice.rate)]
    api = build_url(f"/api/admin/statements/{choice.month}", pairs)
    values: dict[str, Any] = {"choice": choice, "by": by, "tables": result.tables}
    # A closed month keeps its own exchange rate.
    values["money"] = DisplayCurrency(choice.currency, result.options.currency.per_usd)
    return render(
        request, "statement", result, params=params, api=api if result.tables else None, **values
    )


@router.get("/margin", **_READ_ALL)
def margin_page(request: Request, params: FromUrl[MarginPageParams]) -> Response:
    with open_ledger(request) as context:
        choice = month_end.choose_month(context, params.month, _currency(request))
        by = params.by or month_end.customer_field(choice)
        shown = None if params.download or params.search.strip() else params.limit
        result = month_end.shown_margin(context, choice, by, params.markup, shown)
    values: dict[str, Any] = {"params": params, "choice": choice, "by": by}
    if isinstance(result, str):
        return render(request, "margin", None, problem=result, api=None, **values)
    if params.download:
        name = f"margin-{result.month}-{result.currency}.csv"
        return csv_response(name, CSV_COLUMNS, csv_rows(result))
    terms = {"by": by, "markup": params.markup or None, "currency": choice.currency}
    api = build_url(f"/api/admin/margins/{choice.month}", [*terms.items(), ("rate", choice.rate)])
    values["money"] = DisplayCurrency(result.currency, result.rate)
    wanted = params.search.strip().casefold()
    rows = [row for row in result.rows if wanted in (row.customer or "").casefold()]
    return render(request, "margin", result, rows=rows, api=api, **values)
