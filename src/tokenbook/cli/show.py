"""`tokenbook show`"""

from datetime import datetime, tzinfo
from typing import Annotated

import msgspec
import typer

from tokenbook.cli.options import TableOrJson, Zone, open_query
from tokenbook.cli.output import print_json
from tokenbook.model.call import PUBLIC_FIELDS, SUBSCRIPTION, Call, Charge
from tokenbook.model.errors import InputError
from tokenbook.model.money import usd_text
from tokenbook.model.periods import from_ms
from tokenbook.model.transcript import Transcript
from tokenbook.model.usage import unit_of
from tokenbook.render import tables
from tokenbook.render.tables import TextColumn, printable


def show(
    identifier: Annotated[
        str,
        typer.Argument(metavar="ID", help="A call's id, or the provider's reply or request id."),
    ],
    zone: Zone = None,
    form: TableOrJson = "table",
) -> None:
    """Show one call, down to its rates and raw usage, and its prompt and answer if stored."""
    from tokenbook.services.calls import read_transcript

    with open_query(zone=zone) as (books, query):
        found = books.store.find(identifier.strip())
        changes = books.store.reprices([found[0].id]) if found else []
        transcript = read_transcript(books, found[0]) if found else None
        unless = ", unless it was pruned" * books.store.has_summaries(query)
    if not found:
        raise InputError(
            f"No call has the id {identifier!r}{unless}. `tokenbook calls` lists them."
        )
    if len(found) > 1:
        ids = ", ".join(call.id for call in found[:10])
        raise InputError(f"{len(found)} calls have that id. Show one of: {ids}")
    if form == "json":
        stored = {"transcript": transcript} if transcript else {}
        print_json(found[0].to_json() | _held(found[0]) | stored)
    else:
        print_call(found[0], query.zone)
        for change in changes:
            old, new = (
                "unknown" if n is None else f"${usd_text(n)}"
                for n in (change.old_cost_nanos, change.new_cost_nanos)
            )
            when = from_ms(change.changed_ms).astimezone(query.zone)
            what = (
                "Its worth was repriced"
                if found[0].billing == SUBSCRIPTION
                else f"Repriced from {old} to {new}"
            )
            print(f"\n{what} on {when:%Y-%m-%d at %H:%M}.")
        if transcript:
            _print_transcript(transcript)


def _held(call: Call) -> dict[str, str]:
    amounts = {"held_usd": call.held_nanos, "assumed_usd": call.assumed_nanos}
    return {name: usd_text(nanos) for name, nanos in amounts.items() if nanos}


def _print_transcript(transcript: Transcript) -> None:
    for title, turns in (("prompt", transcript.prompt), ("answer", transcript.answer)):
        print(f"\nThe {title}:" if turns else f"\nNo {title} was seen.")
        for turn in turns:
            print(f"  {printable(turn.heading)}")
            # Behind a bar, so that no text can pass for a heading or a field.
            for line in turn.text.replace("\r\n", "\n").split("\n"):
                print(f"  | {printable(line.expandtabs(4))}")
    for note in transcript.notes:
        print(f"\n{note}")


def print_call(call: Call, zone: tzinfo) -> None:
    document = call.to_json()
    fields = {name: document[name] for name in PUBLIC_FIELDS if name != "tags"}
    fields |= {f"tag:{name}": value for name, value in call.tags.items()}
    fields["cost_usd"] = fields["cost_usd"] or "unknown"
    fields["list_usd"] = "unknown" if call.list_status == "unknown" else fields["list_usd"]
    fields |= _held(call)
    fields["retold"] = "yes: another program copied the counts" if call.retold else None
    fields["summarizes"] = call.summarizes and f"{call.summarizes:,} pruned; the figures are sums"
    for name, value in fields.items():
        if isinstance(value, datetime):
            print(f"{name:<20}{value.astimezone(zone).isoformat(' ', 'seconds')}")
        elif value is not None:
            print(f"{printable(name):<19} {printable(value)}")
    if call.charges:
        print()
        _print_charges(call.charges)
    if call.raw_usage_json:
        lines = msgspec.json.format(call.raw_usage_json, indent=2).split("\n")
        print("\nThe provider's usage:", *map(printable, lines), sep="\n")


def _rate(charge: Charge) -> str:
    if charge.rate is None:
        return "no rate"
    return f"${charge.rate:f} {unit_of(charge.kind)[1]}"


def _print_charges(charges: tuple[Charge, ...]) -> None:
    costs = ["unknown" if c.cost_usd is None else f"${c.cost_usd:.9f}" for c in charges]
    tables.print_table(
        [
            TextColumn("model", [printable(c.model or "") for c in charges], False, shrinks=True),
            TextColumn("kind", [c.kind for c in charges], numeric=False),
            TextColumn("quantity", [tables.format_count(c.quantity) for c in charges]),
            TextColumn("rate", [_rate(c) for c in charges]),
            TextColumn("cost", costs),
            TextColumn("source", [printable(c.source or "") for c in charges], False, shrinks=True),
        ]
    )
