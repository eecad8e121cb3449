"""The ledger as the lines of an export, one for each call."""

from collections.abc import Generator
from typing import Any

from tokenbook.importers.exports import export_line
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.ledger.transfer import dump_rows
from tokenbook.model.call import Call
from tokenbook.model.usage import SETTLED


def export_lines(store: Store, query: Query) -> Generator[dict[str, Any], None, None]:
    # A line is held back until the next is in sight, to take the settled jobs that follow it.
    held = None
    settled: list[Call] = []
    for row, reprices in dump_rows(store, query):
        if row.call.usage_status == SETTLED:
            settled += row.records or (row.call,)
            continue
        if held:
            yield export_line(*held, settled)
            settled = []
        held = row, reprices
    if held:
        yield export_line(*held, settled)
