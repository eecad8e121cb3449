"""Reads the bills that are too large to hold, and that may come in several files."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from tokenbook.ledger.bills import slice_bill
from tokenbook.model.errors import InputError
from tokenbook.providers.bills import Bill
from tokenbook.reconcile.hints import BillHints
from tokenbook.reconcile.providers.base import StreamLayout
from tokenbook.reconcile.providers.registry import PROVIDER_BILLING, billing_for
from tokenbook.reconcile.tables.entries import BillBuilder
from tokenbook.reconcile.tables.table import quote_names
from tokenbook.tables.files import open_tables
from tokenbook.tables.hints import DayRange
from tokenbook.tables.stream import TableStream

_LAYOUTS = [layout for each in PROVIDER_BILLING.values() for layout in each.stream_layouts]


def find_stream_layout(path: Path, provider: str, hints: BillHints) -> StreamLayout | None:
    """Return the layout of a file, or None if it is not one of those that are streamed."""
    if not path.is_file():  # A pipe can be read only once.
        return None
    own = billing_for(provider).stream_layouts
    found: list[StreamLayout] = []
    sheets: set[str] = set()

    def is_header(keys: set[str]) -> bool:
        matches = [layout for layout in (*own, *_LAYOUTS) if layout.matches(keys)]
        found.extend(matches)
        return bool(matches)

    try:
        with closing(open_tables(path, is_header, hints)) as tables:
            has_other_table = (first := next(tables, False)) is None
            if isinstance(first, TableStream) and first.sheet:
                sheets = {table.sheet for table in (first, *tables) if table and table.sheet}
    except InputError:
        if not found and _is_packed(path):
            raise
        has_other_table = False  # Whichever reader gets the file reports the problem.
    check_one_sheet(sheets)
    if has_other_table and _is_packed(path):
        known = ", ".join(dict.fromkeys(layout.name for layout in _LAYOUTS))
        raise InputError(f"It is none of these: {known}. Give any other bill as CSV or xlsx.")
    if found and found[0] not in own:
        names = [name for name, b in PROVIDER_BILLING.items() if set(b.stream_layouts) & {*found}]
        fix = f"Give it to `tokenbook reconcile {'` or `'.join(names)}`."
        raise InputError(f"It is {found[0].name}, and was given for {provider}. {fix}")
    return found[0] if found else None


def check_one_sheet(sheets: set[str]) -> None:
    """One sheet may be a copy or a summary of another, so they are not added up."""
    if len(sheets) > 1:
        listed = quote_names(sheets)
        raise InputError(f"Several sheets hold a bill: {listed}. Name one with --sheet.")


def is_empty_part(path: Path) -> bool:
    """When a month is delivered again in fewer parts, AWS empties the parts that are left over."""
    return _is_packed(path) and not list(open_tables(path, lambda _: False))


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zip", ".parquet")


def read_streamed(layout: StreamLayout, parts: Sequence[Path], builder: BillBuilder) -> list[Bill]:
    """Return one bill, or several if there are days between the files that none of them covers."""
    current = [builder.source]

    def tables() -> Iterator[TableStream]:
        for path in parts:
            current[0] = path.name
            for table in open_tables(path, layout.matches, builder.hints):
                if table is None:
                    raise InputError(f"It holds a file that is not {layout.name}.")
                yield table
        current[0] = builder.source

    try:
        bill, file_days = layout.read(tables(), builder)
    except InputError as error:
        raise InputError(f"{current[0]}: {error}") from None
    if builder.hints.whole_period:
        return [bill]
    return [slice_bill(bill, *builder.span_ms(days)) for days in _join_days(file_days)]


def _join_days(ranges: Sequence[DayRange]) -> list[DayRange]:
    """Join the ranges that overlap or touch."""
    joined: list[DayRange] = []
    for first, after in sorted(ranges):
        if joined and first <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(after, joined[-1][1])
        else:
            joined.append((first, after))
    return joined
