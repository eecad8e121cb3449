"""Renders the explanation of a change in spend as text."""

from collections.abc import Sequence
from decimal import Decimal

from tokenbook.model.money import usd
from tokenbook.model.periods import from_ms
from tokenbook.render import tables
from tokenbook.render.report import amounts_with_certainty, group_label
from tokenbook.render.tables import TextColumn
from tokenbook.reports.explain import COMPONENTS, ChangeDriver, ExplainedPeriod, Explanation


def explanation_text(explanation: Explanation, max_width: int | None = None) -> str:
    sections = [
        tables.table_text(_period_columns(explanation), False, max_width),
        _headline(explanation),
    ]
    if explanation.change_nanos or any(part.nanos for part in explanation.parts):
        sections.append(tables.table_text(_part_columns(explanation), True, max_width))
    sections += [
        tables.table_text(_driver_columns(explanation, dimension, drivers), False, max_width)
        for dimension, drivers in explanation.drivers.items()
        # If nothing is tagged, the only row would repeat the total.
        if any(driver.name for driver in drivers)
    ]
    notes = [*explanation.notes, f"Times are in {explanation.after.query.zone}."]
    if any(
        p.line.totals.priced < p.line.totals.calls for p in (explanation.before, explanation.after)
    ):
        notes.append("+ marks a lower bound and ~ an estimate. `tokenbook doctor` says why.")
    return "\n\n".join([*sections, "\n".join(notes)])


def _dollars(column: Sequence[int | None]) -> list[str]:
    """Use the places that the largest amount needs, so that rounding residues add no digits."""
    zero = tables.format_amounts([0, max((abs(nanos or 0) for nanos in column), default=0)])[0]

    def text(nanos: int) -> str:
        rounded = usd(abs(nanos)).quantize(Decimal(zero.removeprefix("$")))
        return f"${rounded:,f}" if rounded or not nanos else f"<{zero[:-1]}1"

    return ["unknown" if nanos is None else text(nanos) for nanos in column]


def _signed_amounts(column: Sequence[int]) -> list[str]:
    signs = ["+" if nanos > 0 else "-" if nanos else "" for nanos in column]
    return [sign + text for sign, text in zip(signs, _dollars(column), strict=True)]


def period_text(period: ExplainedPeriod) -> str:
    query = period.query
    days = " to ".join(dict.fromkeys(map(str, (query.since, query.until))))
    if query.end_ms is None:
        return days
    return f"{days}, up to {from_ms(query.end_ms).astimezone(query.zone):%H:%M}"


def _period_columns(explanation: Explanation) -> list[TextColumn]:
    periods = explanation.before, explanation.after
    lines = [period.line for period in periods]
    costs = amounts_with_certainty(
        [line.cost_nanos for line in lines], [line.figures()["cost_status"] for line in lines]
    )
    return [
        TextColumn("period", list(map(period_text, periods)), numeric=False),
        TextColumn(
            "calls", [tables.format_count(line.totals.calls) for line in lines], expendable=1
        ),
        TextColumn("not priced", [f"{line.totals.calls - line.totals.priced:,}" for line in lines]),
        TextColumn("cost ", costs),
    ]


def _headline(explanation: Explanation) -> str:
    change, before = explanation.change_nanos, explanation.before.line.cost_nanos
    is_exact = not any(
        period.line.totals.unknown + period.line.totals.partial
        for period in (explanation.before, explanation.after)
    )
    subject = "Spend" if is_exact else "Known spend"
    if not change:
        return f"{subject} has not changed."
    share = f" ({abs(change) / before:,.1%})" if before else ""
    amount = tables.format_amounts([abs(change)])[0]
    return f"{subject} is {'up' if change > 0 else 'down'} {amount}{share}."


def _part_columns(explanation: Explanation) -> list[TextColumn]:
    rows: list[tuple[str, int, bool]] = []
    for part in explanation.parts:
        rows.append((part.title, part.nanos, False))
        rows += [(f"  {title}", nanos, True) for title, nanos in part.details.items()]
    titles, amounts, are_details = zip(
        *rows, ("total", explanation.change_nanos, False), strict=True
    )
    texts = list(zip(_signed_amounts(amounts), are_details, strict=True))
    bars = tables.bars([0 if is_detail else abs(nanos) for _, nanos, is_detail in rows])
    columns = [
        TextColumn("part", list(titles), numeric=False),
        TextColumn("of which" * any(are_details), [text * is_detail for text, is_detail in texts]),
        TextColumn("change", ["" if is_detail else text for text, is_detail in texts]),
        TextColumn("", [*bars, ""], numeric=False, expendable=1),
    ]
    return [column for column in columns if any(column.cells)]


def _driver_columns(
    explanation: Explanation, dimension: str, drivers: list[ChangeDriver]
) -> list[TextColumn]:
    rest = explanation.rest_nanos(drivers)
    blank = [""] * bool(rest)
    costs = [nanos for driver in drivers for nanos in (driver.before_nanos, driver.after_nanos)]
    texts = _dollars(costs)
    names = [group_label(dimension, driver.name) for driver in drivers] + ["the rest"] * bool(rest)
    not_priced = [f"{driver.not_priced:,}" if driver.not_priced else "" for driver in drivers]
    columns = [
        TextColumn(dimension, names, numeric=False, shrinks=True),
        TextColumn("before", texts[::2] + blank, expendable=3),
        TextColumn("after", texts[1::2] + blank, expendable=3),
        TextColumn(
            "change",
            _signed_amounts([driver.change_nanos for driver in drivers] + [rest] * bool(rest)),
        ),
        TextColumn("not priced", not_priced + blank, expendable=2),
        TextColumn("mostly", list(map(main_reason, drivers)) + blank, numeric=False, expendable=1),
    ]
    return [column for column in columns if any(column.cells)]


def main_reason(driver: ChangeDriver) -> str:
    """Name the component that contributed most in the direction of the driver's change."""
    if not driver.parts:
        return ""
    name = max(driver.parts, key=lambda name: driver.parts[name] * driver.change_nanos)
    return COMPONENTS[name][0].lower()
