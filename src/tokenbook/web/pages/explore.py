"""Explore: any two dimensions crossed."""

from io import StringIO
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tokenbook.ledger.query import Timings
from tokenbook.model.call import PERIOD_DIMENSIONS, parse_dimension
from tokenbook.model.errors import InputError, suggest
from tokenbook.render.report import flat_table
from tokenbook.render.tables import write_csv
from tokenbook.reports.rankings import cross_tabulate, percentiles_by_line, rank_by, total_line
from tokenbook.reports.report import build_report
from tokenbook.web.books import books_for
from tokenbook.web.breakdown import groups, plot, scope_of
from tokenbook.web.charts import COLOURS
from tokenbook.web.measures import MEASURES
from tokenbook.web.parameters import LAST_30_DAYS, Selection
from tokenbook.web.rendering import currency_of, render
from tokenbook.web.schemas import Answer, Group, Selected

_RANKS = (50, 95, 99)
_TIMES = Timings.__struct_fields__

router = APIRouter()


class Asked(Selection):
    by: str = Field("day", description="The rows: a field, a period or tag:NAME.")
    split: str | None = Field(None, description="The columns. Empty is none; the default is model.")
    measure: str = Field("cost", json_schema_extra={"enum": [*MEASURES]})
    limit: int = Field(25, ge=1, le=200, description="The rows that are not put with the rest.")

    @property
    def usual_since(self) -> str:
        return "1d" if self.by == "hour" else LAST_30_DAYS

    def dimensions(self) -> tuple[str, ...]:
        """A period is always the rows."""
        if self.measure not in MEASURES:
            raise InputError(
                f"{self.measure!r} is not a measure. {suggest(self.measure, MEASURES)}"
            )
        given = filter(None, (self.by or "day", "model" if self.split is None else self.split))
        names = sorted(
            dict.fromkeys(map(parse_dimension, given)), key=lambda n: n not in PERIOD_DIMENSIONS
        )
        if names[1:] and names[1] in PERIOD_DIMENSIONS:
            raise InputError(f"{names[0]} and {names[1]} are both periods. Keep one of them.")
        return tuple(names)


class Percentiles(Answer):
    p50: int
    p95: int
    p99: int


class TimedGroup(Group):
    latency_ms: Percentiles | None = None
    first_token_ms: Percentiles | None = None


class Exploration(Selected):
    total: TimedGroup
    by: str
    split: str | None
    rows: list[TimedGroup]
    columns: list[TimedGroup] = Field(description="With percentiles if `measure` is one.")
    cells: list[list[TimedGroup]] = Field(description="For each of `rows`, each of `columns`.")


def _percentiles(timed: Timings) -> dict[str, Any]:
    ranks = {name: getattr(timed, name) for name in _TIMES}
    return {name: {f"p{n}": ms[n] for n in _RANKS} for name, ms in ranks.items() if ms}


@router.get("/api/explore")
def explore(request: Request, asked: Annotated[Asked, Query()]) -> Exploration:
    """Cost, tokens, errors and percentiles by one dimension, and by a second within it."""
    by, split = (*asked.dimensions(), None)[:2]
    measure = MEASURES[asked.measure]
    with books_for(request) as books:
        scope, store = asked.scope(books), books.store
        query = scope.query
        total = total_line(store, query)

        def timed(*sides: Any) -> dict[Any, dict[str, Any]]:
            found = percentiles_by_line(store, query, *sides)
            return {key[0] if len(key) == 1 else key: _percentiles(t) for key, t in found.items()}

        rows = rank_by(store, query, str(by), total, asked.limit, measure.order)
        table: dict[str, Any] = {"columns": [], "cells": []}
        if split:
            columns = rank_by(store, query, split, total, COLOURS, measure.order)
            own, each = (timed(columns), timed(rows, columns)) if measure.unit == "ms" else ({}, {})
            table["columns"] = groups(TimedGroup, scope, columns, more=own)
            for row, cells in zip(
                rows.lines, cross_tabulate(store, query, rows, columns), strict=True
            ):
                more = {cell.group: each.get((row.group, cell.group), {}) for cell in cells}
                within = scope_of(scope, rows, row)
                table["cells"].append(groups(TimedGroup, within, columns, cells, more))
        whole = TimedGroup.of(total, scope, value=None, **timed().get((), {}))
        return Exploration(
            **Selected.fields(books, scope, whole) | table,
            by=str(by),
            split=split,
            rows=groups(TimedGroup, scope, rows, more=timed(rows)),
        )


@router.get(
    "/api/explore.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}}
)
def explore_csv(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    """Every group, as `tokenbook report --format csv` has it, and its percentiles."""
    with books_for(request) as books:
        query = asked.scope(books).by(*asked.dimensions())
        found = build_report(books.store, query, books.prices.catalog)
        timed = books.store.percentiles(query, _RANKS)
    columns, rows = flat_table(found)
    for line, row in zip(found.lines, rows, strict=True):
        for name in _TIMES:
            known = getattr(timed.get(line.group), name, {})
            row.update({f"p{rank}_{name}": ms for rank, ms in known.items()})
    columns += [f"p{rank}_{name}" for name in _TIMES for rank in _RANKS]
    text = StringIO()
    write_csv(columns, (map(row.get, columns) for row in rows), text)
    # Without the mark, Excel takes the text for the system's old encoding.
    return Response(
        text.getvalue().encode("utf-8-sig"),
        media_type="text/csv",
        headers={"content-disposition": 'attachment; filename="tokenbook.csv"'},
    )


@router.get("/explore", include_in_schema=False)
def page(request: Request, asked: Annotated[Asked, Query()]) -> Response:
    found, measure, chart = explore(request, asked), MEASURES[asked.measure], None
    if found.by in PERIOD_DIMENSIONS:
        money = currency_of(request)
        chart = plot((found.by, found.split), found.rows, found.cells, measure, money)
    shown = {"measure": measure, "measures": MEASURES, "chart": chart}
    return render(request, "explore", asked=asked, found=found, **shown)
