"""Renders a reconciliation as text: the gap, its causes, and what to do next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import NamedTuple

from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.money import CENT_NANOS, format_usd, usd
from tokenbook.model.usage import unit_of
from tokenbook.reconcile.account import AccountOutcome
from tokenbook.reconcile.currencies import inversion_note
from tokenbook.reconcile.gap.result import CAUSES, GapCause, GapRow, Origin, Reconciliation
from tokenbook.render.tables import UNKNOWN_CELL, TextColumn, printable, table_text

_CENT = Decimal("0.01")
_HALF_CENT_NANOS = CENT_NANOS // 2
_MAX_ROWS = 10
_DESCRIPTIONS: dict[GapCause, str] = {
    "untracked_traffic": "usage that the ledger did not see",
    "incomplete_calls": "calls that were cut off or reported no usage",
    "unpriced_calls": "usage that has no price in the ledger",
    "price_difference": "the same usage at another rate",
    "other_charges": "storage, containers, tax and credits",
    "not_yet_billed": "days that the provider is still billing",
    "unexplained": "no evidence for any other cause",
}
_MAX_NAMES = 3


def _usd(nanos: int, signed: bool = False) -> str:
    cents = usd(abs(nanos)).quantize(_CENT)
    digits = f"<${_CENT}" if nanos and not cents else f"${cents:,f}"
    return ("-" if nanos < 0 else "+" if signed and nanos else "") + digits


def _days_text(since: date, until: date) -> str:
    return str(since) if since == until else f"{since} to {until}"


def account_label(result: Reconciliation) -> str:
    is_default = result.account == DEFAULT_ACCOUNT
    return printable(result.provider if is_default else f"{result.provider} ({result.account})")


def _cause_sizes(result: Reconciliation) -> Counter[GapCause]:
    """Sum the absolute amounts of each cause, without rounding errors."""
    sizes = Counter(dict.fromkeys(CAUSES, 0))
    for row in result.rows:
        for cause in row.causes:
            sizes[cause] += abs(row.beyond_rounding(cause))
    return +sizes


def reconciliation_text(result: Reconciliation, max_width: int | None) -> str:
    details = _details(result, max_width) if _cause_sizes(result) else ()
    warning = inversion_note(notes := list(reconciliation_notes(result)))
    summary, others = "\n".join(_summary(result)), "\n".join(n for n in notes if n != warning)
    return "\n\n".join(filter(None, [warning, summary, *details, others]))


def _summary(result: Reconciliation) -> Iterator[str]:
    yield f"{account_label(result)}, {_days_text(result.since, result.until)} ({result.zone})"
    amounts = f"Billed {_usd(result.billed_nanos)}, ledger {_usd(result.ledger_nanos)}"
    if not _cause_sizes(result):
        scope = "" if result.is_covered else " on the days that have a bill"
        yield f"{amounts}: they agree{scope}."
        return
    yield f"{amounts}: a gap of {_usd(result.gap_nanos, signed=True)}."
    verdict = "within" if result.disputed_nanos <= result.tolerated_nanos else "beyond"
    yield (
        f"The differences total {_usd(result.disputed_nanos)}, {verdict} the tolerance of "
        f"{format_usd(result.tolerated_nanos)}. Tax, credits and unfinished days are not counted."
    )


def cause_descriptions(result: Reconciliation) -> dict[GapCause, str]:
    """Describe each cause that is large enough to show."""
    sizes, inferred = _cause_sizes(result), result.inferred
    return {
        cause: (_DESCRIPTIONS[cause] if sizes[cause] else "the rounding of the bill's lines")
        + (" (inferred)" if cause in inferred else "")
        for cause, nanos in result.causes.items()
        if sizes[cause] or abs(nanos) > _HALF_CENT_NANOS
    }


def _details(result: Reconciliation, max_width: int | None) -> Iterator[str]:
    """Yield the table of causes, the advice, and the table of differences."""
    shown, causes = cause_descriptions(result), result.causes
    amounts = [_usd(n, signed=True) for n in (*(causes[c] for c in shown), result.gap_nanos)]
    columns = [
        TextColumn("cause", [*shown, "gap"], numeric=False),
        TextColumn("usd", amounts),
        TextColumn("meaning", [*shown.values(), ""], numeric=False, shrinks=True),
    ]
    yield table_text(columns, has_total=True, max_width=max_width)
    if steps := next_steps(result):
        yield "Next:\n" + "\n".join(f"- {step}" for step in steps)
    if rates := implied_rates(result):
        yield "\n".join(rates)
    if result.price_lines:
        yield (
            f"To match the bill, put this in {SETTINGS_FILE}, in place of any entry of yours for "
            "those days,\nthen run `tokenbook reprice --apply`:"
        )
        yield from result.price_lines
    yield _differences_table(result, max_width)


def next_steps(result: Reconciliation) -> list[str]:
    """Return one step for each cause, with its amount, from largest to smallest."""
    steps: list[str] = []
    for cause, size in _cause_sizes(result).most_common():
        rows = [row for row in result.rows if row.beyond_rounding(cause)]
        if size > _HALF_CENT_NANOS or not steps:
            title, amount = cause.replace("_", " ").capitalize(), _usd(result.causes[cause], True)
            steps.append(f"{title}, {amount}: {_advice(cause, rows, result)}")
    return steps


def _advice(cause: GapCause, rows: list[GapRow], result: Reconciliation) -> str:
    by_name: Counter[str] = Counter()
    for row in rows:
        name = (row.model if row.category == "usage" else None) or _row_label(row)
        by_name[name] += abs(row.beyond_rounding(cause))
    names = _list_text([printable(name) for name, _ in by_name.most_common()])
    days = _days_text(min(row.since for row in rows), max(row.until for row in rows))
    match cause:
        case "untracked_traffic":
            return _untracked_advice(result, names)
        case "incomplete_calls":
            return f"`tokenbook doctor` says why calls to {names} ended without their usage."
        case "unpriced_calls":
            return (
                f"`tokenbook doctor` gives the settings lines that would price {names}. "
                "Add them, then run `tokenbook reprice --apply`."
            )
        case "price_difference" if inversion_note(result.notes):
            return "--rate looks inverted. Give the bill again before you change any price."
        case "price_difference" if rate := result.matching_exchange_rate:
            agree = f"agree at {rate.per_usd:f} {printable(rate.currency)} to the dollar"
            return (
                f"All prices differ by one factor, so check the exchange rate first: they {agree}. "
                f"If yours is right, check the rates of {names} against your contract."
            )
        case "price_difference":
            return f"Check the rates of {names} against the provider's prices or your contract."
        case "other_charges":
            return f"Check that you expect {names}."
        case "not_yet_billed":
            return f"Fetch or export the bill again once the provider has finished {days}."
        case "unexplained":
            return _unexplained_advice([row.beyond_rounding(cause) for row in rows], names)


def _untracked_advice(result: Reconciliation, models: str) -> str:
    origins = [(o, n) for o, n in result.untracked_from.items() if n > _HALF_CENT_NANOS]
    if not origins:
        return f"Look for programs or keys that call {models} without tokenbook."
    parts = [f"{_usd(nanos)} from {_origin_label(origin)}" for origin, nanos in origins]
    return (
        f"The bill points to {_list_text(parts)}. Find what calls {models} there without tokenbook."
    )


def _origin_label(origin: Origin) -> str:
    key = origin.api_key and f"API key {origin.api_key}"
    project = origin.project and f"project {origin.project}"
    return printable(" in ".join(filter(None, (key, project))))


def _unexplained_advice(amounts: list[int], names: str) -> str:
    sentences = []
    if lacking := -sum(nanos for nanos in amounts if nanos < 0):
        sentences.append(
            f"tokenbook recorded {_usd(lacking)} that is not on the bill. Check whether those "
            "calls were free, or were billed to another account or project."
        )
    if extra := sum(nanos for nanos in amounts if nanos > 0):
        sentences.append(
            f"The bill has {_usd(extra)} more than the ledger, and does not show why. "
            "A bill by day and model, with token counts, would narrow it down."
        )
    return f"This is in {names}. {' '.join(sentences)}"


def _list_text(names: list[str]) -> str:
    if len(names) > _MAX_NAMES:
        names = [*names[:_MAX_NAMES], f"{len(names) - _MAX_NAMES:,} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def implied_rates(result: Reconciliation) -> list[str]:
    if inversion_note(result.notes):
        return []
    rows = (row for row in result.rows if row.implied_rate is not None and row.kind)
    rates: dict[tuple[str | None, ...], GapRow] = {}
    # The day with the most usage shows a rate most precisely.
    for row in sorted(rows, key=lambda row: -(row.ledger_quantity or 0)):
        rates.setdefault((row.model, row.kind, row.tier), row)
    texts = []
    for row in list(rates.values())[:_MAX_ROWS]:
        own = "no rate" if row.ledger_rate is None else f"${row.ledger_rate:f}"
        implied = f"${row.implied_rate:f} {unit_of(row.kind or '')[1]}"
        texts.append(f"{_row_label(row)}: the bill implies {implied}; the ledger has {own}.")
    return texts


def _row_label(row: GapRow) -> str:
    tier = None if row.tier == "standard" else row.tier
    return printable(" ".join(filter(None, (row.model, row.kind, tier))) or row.item or "all usage")


class GapItem(NamedTuple):
    """The part of the gap that one cause explains for one model and kind."""

    what: str
    cause: GapCause
    since: date
    until: date
    nanos: int


def largest_differences(result: Reconciliation) -> list[GapItem]:
    """Sum the rows over their days, and sort the sums from largest to smallest."""
    sums: dict[tuple[str, GapCause], GapItem] = {}
    for row in result.rows:
        for cause in filter(row.beyond_rounding, row.causes):
            key = _row_label(row), cause
            item = sums.get(key) or GapItem(*key, row.since, row.until, 0)
            nanos = item.nanos + row.beyond_rounding(cause)
            sums[key] = item._replace(until=row.until, nanos=nanos)
    return sorted(sums.values(), key=lambda item: -abs(item.nanos))


def _differences_table(result: Reconciliation, max_width: int | None) -> str:
    totals = largest_differences(result)
    shown = totals[:_MAX_ROWS]
    spans = [_days_text(each.since, each.until) for each in shown]
    columns = [
        TextColumn("where", [each.what for each in shown], numeric=False, shrinks=True),
        TextColumn("days", spans, numeric=False, expendable=1),
        TextColumn("cause", [each.cause for each in shown], numeric=False),
        TextColumn("usd", [_usd(each.nanos, signed=True) for each in shown]),
    ]
    more = len(totals) - len(shown)
    rest = f"\nAnd {more:,} more. --format json has every row." if more else ""
    return table_text(columns, has_total=False, max_width=max_width) + rest


def _uncovered_notes(result: Reconciliation) -> Iterator[str]:
    for days in result.uncovered:
        calls = f"the ledger's {_usd(days.ledger_nanos)}" if days.has_calls else "that time"
        yield f"No bill covers {_days_text(days.since, days.until)}, so {calls} is not compared."


def reconciliation_notes(result: Reconciliation) -> Iterator[str]:
    yield from _uncovered_notes(result)
    if result.straddling_nanos:
        yield (
            f"The ledger's figure includes {_usd(result.straddling_nanos, signed=True)} for calls "
            "at the period's ends that were billed on the other side of midnight."
        )
    if abs(result.rounding_nanos) > _HALF_CENT_NANOS:
        yield f"The rounding of the bill's lines comes to {_usd(result.rounding_nanos, True)}."
    yield from map(printable, result.notes)
    yield printable(f"From {' and '.join(result.sources)}.")


def failed_check_text(result: Reconciliation) -> str:
    label = account_label(result)
    if result.disputed_nanos <= result.tolerated_nanos:
        return f"{label} has calls on days that no bill covers."
    disputed, tolerated = _usd(result.disputed_nanos), _usd(result.tolerated_nanos)
    return f"{label} differs from its bill by {disputed}, and the tolerance is {tolerated}."


def all_accounts_text(outcomes: Sequence[AccountOutcome], max_width: int | None) -> str:
    results = [outcome.reconciliation for outcome in outcomes]
    billed = [result for result in results if result.sources]
    ledgers = [result.ledger_nanos + result.uncovered_nanos for result in results]
    is_lower_bound = [bool(result.incomplete_calls or result.has_unpriced) for result in results]
    signs = ["+" if is_bound else " " for is_bound in (*is_lower_bound, any(is_lower_bound))]

    def bill_cells(name: str, signed: bool = False) -> list[str]:
        cells = [_usd(getattr(r, name), signed) if r.sources else UNKNOWN_CELL for r in results]
        total = _usd(sum(getattr(result, name) for result in billed), signed)
        return [*cells, total if billed else UNKNOWN_CELL]

    spent = [_usd(n) + sign for n, sign in zip([*ledgers, sum(ledgers)], signs, strict=True)]
    unbilled = sum(result.uncovered_nanos for result in results)
    left_out = f"{_usd(unbilled)} of the ledger has no bill" if unbilled else ""
    columns = [
        TextColumn("provider", [*map(account_label, results), "total"], numeric=False),
        TextColumn("ledger", spent),
        TextColumn("billed", bill_cells("billed_nanos")),
        TextColumn("gap", bill_cells("gap_nanos", signed=True)),
        TextColumn("status", [*map(status_text, outcomes), left_out], numeric=False, shrinks=True),
    ]
    days = _days_text(results[0].since, max(result.until for result in results))
    lines = [f"{days}, in each provider's own days", ""]
    lines += [table_text(columns, has_total=True, max_width=max_width), ""]
    if any(is_lower_bound):
        lines.append("+ marks a lower bound: some calls have no price, or no final usage.")
    for outcome, result in zip(outcomes, results, strict=True):
        if result.sources:
            notes = [*_uncovered_notes(result), *map(printable, outcome.replaced)]
            lines += [f"{account_label(result)}: {text}" for text in notes]
        elif outcome.no_source:
            lines.append(printable(outcome.no_source))
    lines.append("`tokenbook reconcile PROVIDER` explains a gap.")
    return "\n".join(lines)


def status_text(outcome: AccountOutcome) -> str:
    result, sizes = outcome.reconciliation, _cause_sizes(outcome.reconciliation)
    if outcome.failure:
        return "the fetch failed" + ("; this is the stored bill" if result.sources else "")
    if not result.sources:
        return "no bill"
    status = f"mostly {sizes.most_common(1)[0][0]}" if sizes else "agrees"
    return status if result.is_covered else f"{status}; some days have no bill"
