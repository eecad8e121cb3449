"""`tokenbook prices`"""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from tokenbook.cli.options import TableOrJson
from tokenbook.cli.output import print_json
from tokenbook.config.home import default_home
from tokenbook.model.money import usd_text
from tokenbook.model.periods import day_start_ms, now_ms
from tokenbook.render import tables
from tokenbook.render.money import MAIN_KINDS, price_details_text, rate_text
from tokenbook.render.tables import TextColumn, certainty_sign, printable
from tokenbook.reports.price_list import ListedPrice, Workload, cost_of_one_call, search_prices
from tokenbook.reports.queries import parse_days
from tokenbook.services.context import load_prices

_On = Annotated[str | None, typer.Option(metavar="DATE", help="The day. [default: today]")]


class _SearchByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = args and (args[0] in self.commands or args[0] == "--help")
        return super().parse_args(ctx, args if named else ["search", *args])


app = typer.Typer(
    cls=_SearchByDefault,
    help="Search, compare and update prices. `prices TEXT` is short for `prices search TEXT`.",
    rich_markup_mode=None,
)


@app.command()
def search(
    text: Annotated[str, typer.Argument(metavar="TEXT", help="Part of a model's name.")] = "",
    provider: Annotated[str | None, typer.Option(help="Only this provider's.")] = None,
    on: _On = None,
    history: Annotated[bool, typer.Option("--history", help="Every dated price.")] = False,
    form: TableOrJson = "table",
) -> None:
    """Show rates, with their dates and sources."""
    book = load_prices(default_home())
    day = parse_days(on, UTC)[0] if on else datetime.now(UTC).date()
    found = search_prices(book, text, provider, None if history else day)
    if form == "json":
        print_json({"as_of": book.catalog.as_of, "prices": found})
        return
    if found:
        _print_prices(found)
        print(
            f"\nTokens are in USD per million. The list prices are those of {book.catalog.as_of}."
        )
    else:
        print("No price matches. A [[prices]] entry in tokenbook.toml adds one.")
    if warning := book.catalog.age_warning:
        print(warning)


def _print_prices(found: list[ListedPrice]) -> None:
    def text(title: str, values: list[Any], expendable: int = 0) -> TextColumn:
        return TextColumn(
            title, [printable(value or "") for value in values], False, expendable, True
        )

    columns = [
        text("provider", [price.provider for price in found]),
        text("model", [price.model for price in found]),
        *(
            TextColumn(
                kind,
                [rate_text(price.rates.get(kind)) for price in found],
                True,
                3 * (kind == "cache_write"),
            )
            for kind in MAIN_KINDS
        ),
        text("from", [price.since for price in found], 1),
        text("until", [price.until for price in found], 1),
        text("source", [price.source for price in found], 2),
        text("also", [price_details_text(price) for price in found], 4),
    ]
    tables.print_table(column for column in columns if any(column.cells))


@app.command()
def compare(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Or provider/model.")],
    input_tokens: Annotated[int, typer.Option("--input", min=0, max=10**9, help="Tokens a call.")],
    output_tokens: Annotated[
        int, typer.Option("--output", min=0, max=10**9, help="Tokens a call.")
    ],
    cached: Annotated[int, typer.Option(min=0, help="Of the input, those read from cache.")] = 0,
    calls: Annotated[int, typer.Option(min=1, max=10**12)] = 1,
    tier: Literal["batch", "flex", "priority", "fast"] | None = None,
    on: _On = None,
    form: TableOrJson = "table",
) -> None:
    """Price one workload on several models, cheapest first."""
    book = load_prices(default_home())
    workload = Workload(input_tokens, cached, output_tokens, tier)
    time_ms = day_start_ms(parse_days(on, UTC)[0]) if on else now_ms()
    quotes = [cost_of_one_call(book, name, workload, time_ms) for name in models]
    quotes.sort(key=lambda quote: (quote[2].cost_nanos is None, quote[2].cost_nanos))
    costs = [cost for _, _, cost in quotes]
    totals = [None if cost.cost_nanos is None else cost.cost_nanos * calls for cost in costs]
    if form == "json":
        rows = [
            {
                "provider": provider,
                "model": model,
                "cost_usd": None if total is None else usd_text(total),
                "cost_status": cost.cost_status,
                "cost_note": cost.cost_note,
            }
            for (provider, model, cost), total in zip(quotes, totals, strict=True)
        ]
        print_json(rows)
        return
    marks = [
        certainty_sign(c.cost_status == "partial", c.cost_status == "estimated") for c in costs
    ]
    columns = [
        TextColumn("provider", [provider for provider, _, _ in quotes], numeric=False),
        TextColumn("model", [printable(model) for _, model, _ in quotes], numeric=False),
        TextColumn(
            "cost ",
            [a + mark for a, mark in zip(tables.format_amounts(totals), marks, strict=True)],
        ),
        TextColumn(
            "note", [printable(cost.cost_note or "") for cost in costs], False, shrinks=True
        ),
        TextColumn("", tables.bars([total or 0 for total in totals]), False, expendable=1),
    ]
    tables.print_table(column for column in columns if any(column.cells))
    print("\nModels count the same text as different numbers of tokens.")


@app.command()
def update(
    url: Annotated[
        str | None, typer.Option(help="Another feed in the form of genai-prices.")
    ] = None,
) -> None:
    """Fetch the latest list prices. Stored calls keep their cost until `reprice`."""
    from tokenbook.pricing.update import DEFAULT_URL, update_prices

    done = update_prices(default_home(), url or DEFAULT_URL)
    print(
        f"The list prices are now those of {done.as_of}: {done.models:,} models.\n"
        "`tokenbook reprice` shows what they would change in stored calls."
    )
