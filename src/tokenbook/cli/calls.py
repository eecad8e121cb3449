"""`tokenbook calls` and `show`."""

from datetime import datetime, tzinfo
from typing import Annotated, Literal

import msgspec
import typer

from tokenbook.cli.options import Since, TableOrJson, Until, Where, Zone
from tokenbook.cli.output import costs_with_certainty, print_no_calls, print_notes, text_column
from tokenbook.config.home import default_home
from tokenbook.model.call import JSON_FIELDS, PUBLIC_FIELDS, SUBSCRIPTION, Call, Charge
from tokenbook.model.money import usd_text
from tokenbook.model.transcript import Transcript
from tokenbook.model.usage import unit_of
from tokenbook.render.estimates import basis_text
from tokenbook.render.machine import print_csv_values, print_json, print_json_lines
from tokenbook.render.tables import TextColumn, format_count, print_table, printable
from tokenbook.services.calls import count_calls, get_call, list_calls
from tokenbook.services.context import open_query

_TABLE_ROWS = 25
_LIMIT_HELP = f"How many of the latest calls to list. [default: {_TABLE_ROWS} in a table, or all]"
_ID_HELP = "A call's id, or the provider's response id or request id."
_JsonCall = msgspec.defstruct("_JsonCall", JSON_FIELDS, gc=False)


def calls(
    since: Since = None,
    until: Until = None,
    where: Where = None,
    zone: Zone = None,
    limit: Annotated[int | None, typer.Option(min=1, max=10**9, help=_LIMIT_HELP)] = None,
    output_format: Annotated[Literal["table", "jsonl", "csv"], typer.Option("--format")] = "table",
) -> None:
    """List calls, oldest first."""
    if output_format == "table":
        limit = limit or _TABLE_ROWS
    with open_query(default_home(), None, where, since, until, zone) as (context, query):
        listing = list_calls(context, query, limit)
        if output_format == "jsonl":
            print_json_lines(_JsonCall(*call.json_values()) for call in listing.calls)
        elif output_format == "csv":
            print_csv_values(PUBLIC_FIELDS, map(Call.public_values, listing.calls))
        elif latest := list(listing.calls):
            _print_calls(latest, query.zone)
            shown, matching = sum(call.weight for call in latest), count_calls(context, query)
            if matching > shown:
                print(f"\nThe latest {shown:,} of {matching:,}. Use --limit to show more.")
        else:
            print_no_calls(context)
    print_notes(listing.notes)


def _print_calls(calls: list[Call], zone: tzinfo) -> None:
    times = [f"{call.time.astimezone(zone):%Y-%m-%d %H:%M:%S}" for call in calls]
    columns = [
        text_column("id", [call.id for call in calls], shrinks=False),
        text_column("time", times, expendable=1, shrinks=False),
        text_column("model", [call.model for call in calls]),
        text_column("feature", [call.feature for call in calls], expendable=2),
        text_column("user", [call.user for call in calls], expendable=4),
        TextColumn("input", [format_count(call.input_tokens) for call in calls], expendable=3),
        TextColumn("output", [format_count(call.output_tokens) for call in calls], expendable=3),
        TextColumn("cost ", costs_with_certainty([(c.cost_usd, c.cost_status) for c in calls])),
        TextColumn("likely ", _likely_cells(calls)),
        text_column("note", map(_note, calls)),
    ]
    print_table(column for column in columns if any(column.cells))


def _likely_cells(calls: list[Call]) -> list[str]:
    texts = costs_with_certainty([(call.likely_usd, "estimated") for call in calls])
    return ["" if c.likely_nanos is None else text for c, text in zip(calls, texts, strict=True)]


def _note(call: Call) -> str:
    if call.usage_status == "pending":
        return call.usage_note or "in flight"
    error = call.error and " ".join(str(part) for part in (call.status, call.error) if part)
    pruned = f"summary of {call.summarizes:,}" if call.summarizes else None
    subscription = None
    if call.billing == SUBSCRIPTION:
        (value,) = costs_with_certainty([(call.list_usd, call.list_status)])
        subscription = f"subscription, list value {value.rstrip()}"
    return "; ".join(filter(None, (pruned, subscription, error, call.usage_note, call.cost_note)))


def show(
    identifier: Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)],
    zone: Zone = None,
    output_format: TableOrJson = "table",
) -> None:
    """Show one call in full: its charges, its raw usage, and any stored prompt and response."""
    with open_query(default_home(), zone=zone) as (context, query):
        stored = get_call(context, identifier)
    call = stored.call
    if output_format == "json":
        transcript = {"transcript": stored.transcript} if stored.transcript else {}
        basis = {} if call.likely_nanos is None else {"likely_basis": call.likely_basis}
        print_json(call.to_json() | _hold_fields(call) | basis | transcript)
        return
    _print_call(call, query.zone)
    for repricing in stored.repricings:
        amounts = repricing.old_usd, repricing.new_usd
        old, new = ("unknown" if amount is None else f"${amount:f}" for amount in amounts)
        change = f"Repriced from {old} to {new}"
        if call.billing == SUBSCRIPTION:
            change = "Its list value was repriced"
        print(f"\n{change} on {repricing.time.astimezone(query.zone):%Y-%m-%d at %H:%M}.")
    if stored.transcript:
        _print_transcript(stored.transcript)


def _hold_fields(call: Call) -> dict[str, str]:
    amounts = {"held_usd": call.held_nanos, "assumed_usd": call.assumed_nanos}
    return {name: usd_text(nanos) for name, nanos in amounts.items() if nanos}


def _print_call(call: Call, zone: tzinfo) -> None:
    document = call.to_json()
    fields = {name: document[name] for name in PUBLIC_FIELDS if name != "tags"}
    fields |= {f"tag:{name}": value for name, value in call.tags.items()}
    fields["cost_usd"] = fields["cost_usd"] or "unknown"
    fields["list_usd"] = "unknown" if call.list_status == "unknown" else fields["list_usd"]
    fields |= _hold_fields(call)
    fields["retold"] = "yes: the counts are from a log or a span" if call.retold else None
    fields["summarizes"] = call.summarizes and f"{call.summarizes:,} pruned; the figures are sums"
    for name, value in fields.items():
        if isinstance(value, datetime):
            print(f"{name:<20}{value.astimezone(zone).isoformat(' ', 'seconds')}")
        elif value is not None:
            print(f"{printable(name):<19} {printable(value)}")
    if call.likely_nanos is not None and call.likely_basis:
        print(f"\n{printable(basis_text(call.likely_basis))}")
    if call.charges:
        print()
        _print_charges(call.charges)
    if call.raw_usage_json:
        lines = msgspec.json.format(call.raw_usage_json, indent=2).split("\n")
        print("\nThe provider's usage:", *map(printable, lines), sep="\n")


def _print_charges(charges: tuple[Charge, ...]) -> None:
    rates = ["no rate" if c.rate is None else f"${c.rate:f} {unit_of(c.kind)[1]}" for c in charges]
    costs = ["unknown" if c.cost_usd is None else f"${c.cost_usd:.9f}" for c in charges]
    columns = [
        text_column("model", [charge.model for charge in charges]),
        text_column("kind", [charge.kind for charge in charges], shrinks=False),
        TextColumn("quantity", [format_count(charge.quantity) for charge in charges]),
        TextColumn("rate", rates),
        TextColumn("cost", costs),
        text_column("source", [charge.source for charge in charges]),
    ]
    print_table(columns)


def _print_transcript(transcript: Transcript) -> None:
    for title, turns in (("prompt", transcript.prompt), ("response", transcript.answer)):
        print(f"\nThe {title}:" if turns else f"\nNo {title} was seen.")
        for turn in turns:
            print(f"  {printable(turn.heading)}")
            # The bar keeps stored text from being mistaken for a heading or a field.
            for line in turn.text.replace("\r\n", "\n").split("\n"):
                print(f"  | {printable(line.expandtabs(4))}")
    for note in transcript.notes:
        print(f"\n{note}")
