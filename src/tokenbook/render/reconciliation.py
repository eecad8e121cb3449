"""A reconciliation for people: the answer, its causes, and what to do next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import NamedTuple

from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.money import usd
from tokenbook.model.usage import unit_of
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.account import AccountOutcome
from tokenbook.reconcile.gap.periods import CENT_NANOS
from tokenbook.reconcile.gap.result import CAUSES, GapCause, GapRow, Reconciliation
from tokenbook.render.tables import UNKNOWN_CELL, TextColumn, printable, table_text

_CENT = Decimal("0.01")
_HALF_CENT_NANOS = CENT_NANOS // 2
_MOST_ROWS = 10
_MEANINGS: dict[GapCause, str] = {
    "untracked_traffic": "usage that the ledger did not see",
    "incomplete_calls": "calls that were cut, or had no usage",
    "unpriced_calls": "usage that has no price in the ledger",
    "price_difference": "the same usage at another rate",
    "other_charges": "storage, containers, tax and credits",
    "not_yet_billed": "days that the provider has not finished",
    "unexplained": "no evidence for any other cause",
}
_NEXT_STEPS: dict[GapCause, str] = {
    "untracked_traffic": "Look for programs or keys that call the provider without tokenbook.",
    "incomplete_calls": "`tokenbook doctor` says why those calls have no final usage.",
    "unpriced_calls": "`tokenbook doctor` gives the settings lines for the models with no price.",
    "price_difference": "Check the rates below against the provider's price page or your contract.",
    "other_charges": "See whether you expect the other charges.",
    "not_yet_billed": "Fetch or export the bill again once the provider has finished those days.",
    "unexplained": "Check that the bill and the ledger are for the same account and projects. "
    "A bill with token counts can say more.",
}


def _usd(nanos: int, signed: bool = False) -> str:
    cents = usd(abs(nanos)).quantize(_CENT)
    digits = f"<${_CENT}" if nanos and not cents else f"${cents:,f}"
    return ("-" if nanos < 0 else "+" if signed and nanos else "") + digits


def _days(since: date, until: date) -> str:
    return str(since) if since == until else f"{since} to {until}"


def account_label(found: Reconciliation) -> str:
    is_default = found.account == DEFAULT_ACCOUNT
    return printable(found.provider if is_default else f"{found.provider} ({found.account})")


def _sizes(found: Reconciliation) -> Counter[GapCause]:
    """How much each cause holds, in either direction, rounding aside."""
    sizes = Counter(dict.fromkeys(CAUSES, 0))
    for row in found.rows:
        for cause in row.causes:
            sizes[cause] += abs(row.beyond_rounding(cause))
    return +sizes


def reconciliation_text(found: Reconciliation, room: int | None) -> str:
    parts = ["\n".join(_answer(found))]
    if _sizes(found):
        parts += [_causes_table(found, room), *_advice(found), _rows_table(found, room)]
    parts.append("\n".join(reconciliation_notes(found)))
    return "\n\n".join(parts)


def _answer(found: Reconciliation) -> Iterator[str]:
    zone = billing_zone(found.provider)
    yield f"{account_label(found)}, {_days(found.since, found.until)} ({zone})"
    amounts = f"Billed {_usd(found.billed_nanos)}, ledger {_usd(found.ledger_nanos)}"
    if not _sizes(found):
        yield f"{amounts}: they agree{'' if found.is_whole else ' on the days that have a bill'}."
        return
    yield f"{amounts}: a gap of {_usd(found.gap_nanos, signed=True)}."
    verdict = "within" if found.disputed_nanos <= found.tolerated_nanos else "beyond"
    yield (
        f"Without tax, credits and the last unfinished days, the differences add up to "
        f"{_usd(found.disputed_nanos)}, {verdict} the tolerance of {_usd(found.tolerated_nanos)}."
    )


def cause_descriptions(found: Reconciliation) -> dict[GapCause, str]:
    """Of the causes that are worth showing."""
    sizes, inferred = _sizes(found), found.inferred
    return {
        cause: (_MEANINGS[cause] if sizes[cause] else "the rounding of the bill's lines")
        + (" (inferred)" if cause in inferred else "")
        for cause, nanos in found.causes.items()
        if sizes[cause] or abs(nanos) > _HALF_CENT_NANOS
    }


def _causes_table(found: Reconciliation, room: int | None) -> str:
    shown, causes = cause_descriptions(found), found.causes
    amounts = [_usd(n, signed=True) for n in (*(causes[c] for c in shown), found.gap_nanos)]
    columns = [
        TextColumn("cause", [*shown, "gap"], numeric=False),
        TextColumn("usd", amounts),
        TextColumn("meaning", [*shown.values(), ""], numeric=False, shrinks=True),
    ]
    return table_text(columns, has_total=True, room=room)


def next_steps(found: Reconciliation) -> list[str]:
    steps = [_NEXT_STEPS[cause] for cause, _ in _sizes(found).most_common(3)]
    return steps if found.disputed_nanos > found.tolerated_nanos else []


def implied_rates(found: Reconciliation) -> list[str]:
    rates = {
        (row.model, row.kind, row.tier): row
        for row in found.rows
        if row.implied_rate is not None and row.kind
    }
    return [_rate_text(row) for row in list(rates.values())[:_MOST_ROWS]]


def _advice(found: Reconciliation) -> Iterator[str]:
    if steps := next_steps(found):
        yield "Next:\n" + "\n".join(f"- {step}" for step in steps)
    if rates := implied_rates(found):
        yield "\n".join(rates)
    if found.price_lines:
        yield (
            f"To match the bill, put this in {SETTINGS_FILE}, in place of any entry of yours for "
            "those days,\nthen run `tokenbook reprice --apply`:"
        )
        yield from found.price_lines


def _what(row: GapRow) -> str:
    tier = None if row.tier == "standard" else row.tier
    return printable(" ".join(filter(None, (row.model, row.kind, tier))) or row.item or "all usage")


def _rate_text(row: GapRow) -> str:
    ours = "no rate" if row.ledger_rate is None else f"${row.ledger_rate:f}"
    unit = unit_of(row.kind or "")[1]
    return f"{_what(row)}: the bill implies ${row.implied_rate:f} {unit}; the ledger has {ours}."


class GapItem(NamedTuple):
    what: str
    cause: GapCause
    since: date
    until: date
    nanos: int


def largest_differences(found: Reconciliation) -> list[GapItem]:
    """The largest first, with the days of each heading and cause together."""
    groups: dict[tuple[str, GapCause], list[GapRow]] = {}
    for row in found.rows:
        for cause in row.causes:
            if row.beyond_rounding(cause):
                groups.setdefault((_what(row), cause), []).append(row)
    summed = (
        GapItem(
            what, cause, rows[0].since, rows[-1].until, sum(r.beyond_rounding(cause) for r in rows)
        )
        for (what, cause), rows in groups.items()
    )
    return sorted(summed, key=lambda difference: -abs(difference.nanos))


def _rows_table(found: Reconciliation, room: int | None) -> str:
    totals = largest_differences(found)
    shown = totals[:_MOST_ROWS]
    spans = [_days(each.since, each.until) for each in shown]
    columns = [
        TextColumn("where", [each.what for each in shown], numeric=False, shrinks=True),
        TextColumn("days", spans, numeric=False, expendable=1),
        TextColumn("cause", [each.cause for each in shown], numeric=False),
        TextColumn("usd", [_usd(each.nanos, signed=True) for each in shown]),
    ]
    more = len(totals) - len(shown)
    rest = f"\nAnd {more:,} more. --format json has every row." if more else ""
    return table_text(columns, has_total=False, room=room) + rest


def _uncovered(found: Reconciliation) -> Iterator[str]:
    for days in found.uncovered:
        calls = f"the ledger's {_usd(days.ledger_nanos)}" if days.has_calls else "that time"
        yield f"No bill covers {_days(days.since, days.until)}, so {calls} is not compared."


def reconciliation_notes(found: Reconciliation) -> Iterator[str]:
    yield from _uncovered(found)
    if found.straddling_nanos:
        yield (
            f"The ledger's figure includes {_usd(found.straddling_nanos, signed=True)} for calls "
            "at the period's ends that were billed on the other side of midnight."
        )
    if abs(found.rounding_nanos) > _HALF_CENT_NANOS:
        yield f"The rounding of the bill's lines comes to {_usd(found.rounding_nanos, True)}."
    yield from map(printable, found.notes)
    yield printable(f"From {' and '.join(found.sources)}.")


def failed_check_text(found: Reconciliation) -> str:
    if found.disputed_nanos <= found.tolerated_nanos:
        return f"{account_label(found)} has calls on days that no bill covers."
    return (
        f"{account_label(found)} differs from its bill by {_usd(found.disputed_nanos)}, "
        f"and the tolerance is {_usd(found.tolerated_nanos)}."
    )


def all_accounts_text(outcomes: Sequence[AccountOutcome], room: int | None) -> str:
    results = [outcome.reconciliation for outcome in outcomes]
    billed = [found for found in results if found.sources]
    ledgers = [found.ledger_nanos + found.uncovered_nanos for found in results]
    is_unsure = [bool(found.incomplete_calls or found.has_unpriced) for found in results]
    marks = ["+" if unsure else " " for unsure in (*is_unsure, any(is_unsure))]

    def of_bills(name: str, signed: bool = False) -> list[str]:
        cells = [_usd(getattr(f, name), signed) if f.sources else UNKNOWN_CELL for f in results]
        total = _usd(sum(getattr(found, name) for found in billed), signed)
        return [*cells, total if billed else UNKNOWN_CELL]

    spent = [_usd(n) + mark for n, mark in zip([*ledgers, sum(ledgers)], marks, strict=True)]
    unbilled = sum(found.uncovered_nanos for found in results)
    left_out = f"{_usd(unbilled)} of the ledger has no bill" if unbilled else ""
    columns = [
        TextColumn("provider", [*map(account_label, results), "total"], numeric=False),
        TextColumn("ledger", spent),
        TextColumn("billed", of_bills("billed_nanos")),
        TextColumn("gap", of_bills("gap_nanos", signed=True)),
        TextColumn("status", [*map(status_text, outcomes), left_out], numeric=False, shrinks=True),
    ]
    days = _days(results[0].since, max(found.until for found in results))
    lines = [f"{days}, in each provider's own days", ""]
    lines += [table_text(columns, has_total=True, room=room), ""]
    if any(is_unsure):
        lines.append("+ marks a lower bound: some calls have no price, or no final usage.")
    for outcome in outcomes:
        if outcome.reconciliation.sources:
            remarks = [*_uncovered(outcome.reconciliation), *map(printable, outcome.replaced)]
            lines += [f"{account_label(outcome.reconciliation)}: {text}" for text in remarks]
        elif outcome.no_source:
            lines.append(printable(outcome.no_source))
    lines.append("`tokenbook reconcile PROVIDER` explains a gap.")
    return "\n".join(lines)


def status_text(outcome: AccountOutcome) -> str:
    found, sizes = outcome.reconciliation, _sizes(outcome.reconciliation)
    if outcome.failure:
        return "the fetch failed" + ("; this is the stored bill" if found.sources else "")
    if not found.sources:
        return "no bill"
    status = f"mostly {sizes.most_common(1)[0][0]}" if sizes else "agrees"
    return status if found.is_whole else f"{status}; some days have no bill"
