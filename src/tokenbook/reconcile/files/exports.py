"""What the consoles' exports share: rows with figures, between empty days and people's totals."""

from collections.abc import Mapping
from decimal import Decimal

from tokenbook.reconcile.currencies import USD, minor_places
from tokenbook.reconcile.files.totals import without_totals
from tokenbook.reconcile.tables.grid import Row
from tokenbook.reconcile.tables.table import BLANKS, Table


def export_rows(table: Table) -> list[Row]:
    """Without footnotes. A row that stops short of a figure is then known by its empty cell."""
    if table.grid.delimiter == ",":
        table.usual_mark = "point"
    if len(table.parts) > 1:
        _check_joins(table)
    return [
        row
        for row in table.rows
        if row.cells[0][:1].isdigit() or any(cell not in BLANKS for cell in row.cells[1:])
    ]


def _check_joins(table: Table) -> None:
    # The empty days of two projects' exports are alike, and double nothing.
    others = [i for i, key in enumerate(table.keys) if not key.startswith(("start", "end"))]
    seen: dict[tuple[str, ...], int] = {}
    for part in table.parts:
        rows = {tuple(row.cells): row for row in part if any(map(row.at, others))}
        for cells, row in rows.items():
            if cells in seen:
                problem = f"it repeats row {seen[cells]}. Join only exports that do not overlap."
                raise table.error(row, problem)
            seen[cells] = row.number


def cost_rows(
    table: Table, amounts: int, dates: int | None, codes: int | None = None
) -> tuple[list[Row], list[Decimal | None], str]:
    rows = export_rows(table)
    currency = table.currency(rows, amounts, codes) or USD
    values = table.numbers(rows, amounts, currency)
    kept = without_totals(table, rows, values, dates, minor_places(currency))
    return [rows[i] for i in kept], [values[i] for i in kept], currency


def count_rows(
    table: Table, titles: Mapping[str, str], dates: int | None
) -> tuple[list[Row], list[dict[str, int]]]:
    """Each row's counts, under the names that `titles` gives their columns."""
    rows = export_rows(table)
    columns = {name: table.counts(rows, table.column(title)) for title, name in titles.items()}
    kept = set(range(len(rows)))
    for counts in columns.values():
        values = [None if count is None else Decimal(count) for count in counts]
        kept.intersection_update(without_totals(table, rows, values, dates, None))
    return [rows[i] for i in sorted(kept)], [
        {name: count for name, counts in columns.items() if (count := counts[i]) is not None}
        for i in sorted(kept)
    ]
