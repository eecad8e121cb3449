"""The tables that are known by their columns, and the search for one's header in a file."""

from collections.abc import Callable, Collection
from itertools import islice

import msgspec

from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError, suggest
from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.reconcile.files import anthropic_exports, google_report, openai_exports
from tokenbook.reconcile.files.contents import Contents, listed
from tokenbook.reconcile.files.plain import read_plain
from tokenbook.reconcile.files.plain_columns import is_plain_header
from tokenbook.reconcile.hints import BillHints
from tokenbook.reconcile.tables.grid import Grid, Row, grids
from tokenbook.reconcile.tables.table import Table, column_key

_MOST_ROWS_ABOVE = 50


class Layout(msgspec.Struct, frozen=True):
    name: str
    # Whose bill it can be; anyone's if empty.
    providers: tuple[str, ...]
    # The columns that it is known by. A bar separates alternatives.
    columns: tuple[str, ...]
    # None where the rows make a bill by themselves.
    read: Callable[[Table, Account], Contents] | None

    def fits(self, keys: Collection[str]) -> bool:
        return all(any(column_key(t) in keys for t in titles.split("|")) for titles in self.columns)


_TIMES = "start_time|start_time_iso"
GOOGLE_EXPORT = Layout("Google's billing export", GOOGLE_HOSTS, ("usage_start_time", "cost"), None)
# fmt: off
_EXPORTS = (
    Layout("OpenAI's cost export", ("openai",), (_TIMES, "amount_value"),
           openai_exports.read_costs),
    Layout("OpenAI's usage export", ("openai",), (_TIMES, "input_tokens", "output_tokens"),
           openai_exports.read_usage),
    Layout("Anthropic's cost export", ("anthropic",), ("usage_date_utc", "cost_usd"),
           anthropic_exports.read_costs),
    Layout("Anthropic's token export", ("anthropic",),
           ("usage_date_utc", "usage_input_tokens_no_cache", "usage_output_tokens"),
           anthropic_exports.read_tokens),
    Layout("Google's billing report", GOOGLE_HOSTS,
           ("Service description", "Unrounded subtotal|Subtotal"), google_report.read_report),
    GOOGLE_EXPORT,
)
# fmt: on
PLAIN = Layout("a plain table", (), (), read_plain)


def find_table(content: str | bytes, hints: BillHints) -> tuple[Layout, Table]:
    candidates = grids(content)
    if hints.sheet and isinstance(content, bytes):
        names = [grid.sheet or "" for grid in candidates]
        candidates = [grid for grid in candidates if grid.sheet == hints.sheet]
        if not candidates:
            raise InputError(f"It has no sheet {hints.sheet!r}. {suggest(hints.sheet, names)}")
    found = [table for grid in candidates if (table := _below_header(grid, hints))]
    if not found:
        raise InputError(
            "No header was found, and it does not begin as JSON does. It should be an export as "
            "it was downloaded, or a table with columns called date, item and amount "
            "(날짜, 항목, 금액). If the amounts have another title, pass it with --amount-column."
        )
    if len(sheets := {table.grid.sheet for _, table in found if table.grid.sheet}) > 1:
        raise InputError(f"Several sheets hold a bill: {listed(sheets)}. Name one with --sheet.")
    return found[0]


def _below_header(grid: Grid, hints: BillHints) -> tuple[Layout, Table] | None:
    above: list[Row] = []
    for row in islice(grid.rows, _MOST_ROWS_ABOVE):
        keys = set(map(column_key, row.cells))
        layout = next((layout for layout in _EXPORTS if layout.fits(keys)), None)
        # A title such as `Period,2026-12,Total,120` has figures, and a header has none.
        has_figures = any(cell.lstrip("$₩€ ")[:1].isdigit() for cell in row.cells)
        if layout or (is_plain_header(keys, hints.amount_column) and not has_figures):
            return layout or PLAIN, Table(grid, above, row, hints)
        above.append(row)
    return None
