"""Two dimensions crossed, as an answer and as a chart."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tokenbook.render.money import DisplayCurrency
from tokenbook.reports.rankings import REST, Ranking
from tokenbook.reports.report import ReportLine
from tokenbook.web import charts, wording
from tokenbook.web.measures import Measure
from tokenbook.web.schemas import Group
from tokenbook.web.scope import Scope

G = TypeVar("G", bound=Group)


def scope_of(scope: Scope, side: Ranking, line: ReportLine) -> Scope:
    if line.group == REST:
        return scope.without(side.dimension, side.values)
    return scope.only(side.dimension, *line.group)


def groups(
    shape: type[G],
    scope: Scope,
    side: Ranking,
    lines: Sequence[ReportLine] | None = None,
    more: Mapping[Any, Mapping[str, Any]] = {},
) -> list[G]:
    """A side's own lines, or the cells of one row. `more` has further fields for each group."""
    return [
        shape.of(
            line,
            scope_of(scope, side, line),
            value=line.group[0] if line.group else None,
            is_rest=line.group == REST,
            **more.get(line.group, {}),
        )
        for line in lines or side.lines
    ]


def plot(
    dimensions: tuple[str, str | None],
    rows: Sequence[Group],
    cells: Sequence[Sequence[Group]],
    measure: Measure,
    money: DisplayCurrency,
) -> charts.Plot:
    """Periods along the bottom, and a series for each column of the cells."""
    period, split = dimensions
    labels = [wording.label(row.value, period) for row in rows]

    def point(when: str, row: Group, cell: Group) -> charts.Point | None:
        value = measure.read(cell) if cell.calls else None
        if value is None:
            return None
        name = wording.label(cell.value, split, cell.is_rest) if split else measure.title
        tip = [when, f"{name}: {measure.text(cell, money)}", wording.calls(cell.calls)]
        if split and measure.adds_up:
            tip[0] += f" · {measure.text(row, money)} in all"
        if unsure := cell.calls - cell.cost_status.priced:
            tip[-1] += f", {unsure:,} not priced"
        return charts.Point(value, "\n".join(tip), measure.link(cell))

    columns = zip(*cells, strict=True) if split else [tuple(rows)]
    series = [
        charts.Series(charts.ink(n, column[0].is_rest), list(map(point, labels, rows, column)))
        for n, column in enumerate(columns)
    ]
    return (charts.bars if measure.adds_up else charts.lines)(labels, series, measure.axis(money))
