"""`tokenbook reprice`"""

import sys
from typing import Annotated

import typer

from tokenbook.cli.options import Since, TableOrJson, Until, Where, Zone, open_query
from tokenbook.cli.output import print_json
from tokenbook.model.money import usd_text
from tokenbook.render import tables
from tokenbook.render.tables import TextColumn, printable
from tokenbook.services import prices as repricing
from tokenbook.services.prices import Changes


def reprice(
    apply: Annotated[bool, typer.Option("--apply", help="Make the changes.")] = False,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    zone: Zone = None,
    form: TableOrJson = "table",
) -> None:
    """Show what today's price book would change in stored calls, each at its own date."""
    with open_query(None, where, since, until, zone) as (books, query):
        changes = repricing.reprice(books, query, apply)
        if books.store.has_summaries(query):
            print("Some calls of this period are pruned, and keep their cost.", file=sys.stderr)
    costs = {group: change for group, change in changes.items() if not group[-1]}
    worths = {group: change for group, change in changes.items() if group[-1]}
    if form == "json":
        # Apart, so that nobody adds a worth to a cost.
        worth_rows = {"subscription_rows": _as_rows(worths)} if worths else {}
        print_json({"applied": apply, "rows": _as_rows(costs), **worth_rows})
    elif changes:
        if costs:
            _print_changes(costs)
        if worths:
            print("\n" * bool(costs) + "Subscription use, in no cost. Its worth at list prices:")
            _print_changes(worths)
        print(
            "\nApplied. `tokenbook show ID` gives a call's earlier cost."
            if apply
            else "\nNothing has changed yet. Add --apply to make these changes."
        )
    else:
        print("No cost would change.")


def _as_rows(changes: Changes) -> list[dict[str, object]]:
    return [
        {
            "month": month,
            "provider": provider,
            "model": model,
            "calls": change.calls,
            "old_usd": None if change.was_unknown == change.calls else usd_text(change.old_nanos),
            "new_usd": None
            if change.becomes_unknown == change.calls
            else usd_text(change.new_nanos),
            "was_unknown": change.was_unknown,
            "becomes_unknown": change.becomes_unknown,
        }
        for (month, provider, model, _), change in changes.items()
    ]


def _print_changes(changes: Changes) -> None:
    def summed(field: str) -> list[int]:
        values = [getattr(change, field) for change in changes.values()]
        return [*values, sum(values)]

    def money(field: str, unknown: str) -> list[str]:
        rows = zip(summed(field), summed(unknown), summed("calls"), strict=True)
        return tables.format_amounts(
            [None if gaps == calls else nanos for nanos, gaps, calls in rows]
        )

    differences = [
        new - old for old, new in zip(summed("old_nanos"), summed("new_nanos"), strict=True)
    ]
    sizes = tables.format_amounts([abs(difference) for difference in differences])
    columns = [
        TextColumn("month", [*(month for month, *_ in changes), "total"], numeric=False),
        TextColumn("provider", [*(printable(name) for _, name, *_ in changes), ""], False, 2),
        TextColumn(
            "model", [*(printable(model or "") for _, _, model, _ in changes), ""], False, 0, True
        ),
        TextColumn("calls", list(map(tables.format_count, summed("calls")))),
        TextColumn("before", money("old_nanos", "was_unknown")),
        TextColumn("after", money("new_nanos", "becomes_unknown")),
        TextColumn(
            "change",
            ["+-"[d < 0] + size for d, size in zip(differences, sizes, strict=True)],
            True,
            1,
        ),
    ]
    tables.print_table(columns, has_total=True)
    lost = sum(max(change.becomes_unknown - change.was_unknown, 0) for change in changes.values())
    if lost:
        print(
            f"\n{lost:,} calls lose their price, since the price book no longer has one for them."
        )
