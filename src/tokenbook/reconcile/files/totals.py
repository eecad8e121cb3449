"""Rows that sum other rows. They are checked, and never counted."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from tokenbook.reconcile.files.grid import Row
from tokenbook.reconcile.files.table import Table, column_key

_WORD = re.compile(
    r"(?i)\b(sub-?)?totals?\b|\bsum(me)?\b|[합소총누] ?계|총액|^계$|공급가액|청구 ?금액"
)
_ONLY_A_TOTAL = re.compile(
    r"(grand|filtered|daily|day|monthly|month|invoice|net)?(sub)?totals?"
    r"(due|amount|cost|(in|ex)cl[a-z]*(vat|tax))?|sum|amountdue|balancedue"
    r"|(총|일|월|일별|월별)?(합계|소계|총계|누계|총액|계)(금액)?|공급가액|총?청구금액"
)


class Sums:
    """What a total may be the sum of, as the rows go by."""

    def __init__(self) -> None:
        self.sums: defaultdict[str, Decimal] = defaultdict(Decimal)
        self.rows = 0

    def add(self, value: Decimal, role: str) -> None:
        self.sums[role] += value
        self.rows += 1

    def candidates(self) -> list[Decimal]:
        """With or without top-ups, before or after tax and credits."""
        found = [self.sums["usage"]]
        for role in ("credit", "tax", "top-up"):
            found += [total + self.sums[role] for total in found]
        return found if self.rows else []


def without_totals(
    table: Table,
    rows: Sequence[Row],
    values: Sequence[Decimal | None],
    dates: int | None,
    places: int | None,
    roles: Sequence[str] | None = None,
) -> list[int]:
    """The indexes of the rows that are not totals.

    `places` are those to which each row may have been rounded, at least; None for counts. A role
    is usage, credit, tax or top-up.
    """
    roles = roles or ["usage"] * len(rows)
    kinds = [_kind(row, dates) for row in rows]
    everything = Sums()
    # The rows between one total and the next. A total may stand above its rows, or below them.
    runs, above, kept = [Sums()], Sums(), []
    claims: list[tuple[Row, Decimal, int, list[Decimal], int]] = []
    step = _rounding_step([v for v, kind in zip(values, kinds, strict=True) if not kind], places)
    for index, (row, value, kind) in enumerate(zip(rows, values, kinds, strict=True)):
        sums = [*runs[-1].candidates(), *above.candidates()] if kind else []
        if kind == "total" or (value and value in sums):
            if value is not None:
                claims.append((row, value, len(runs), sums, above.rows))
            runs.append(Sums())
            continue
        kept.append(index)
        for tally in (everything, above, runs[-1]):
            tally.add(value or Decimal(0), roles[index])
    for row, value, next_run, sums, count in claims:
        sums = [*sums, *runs[next_run].candidates(), *everything.candidates()]
        shown = max(step, _rounding_step([value], places))
        slack = (step * (count or everything.rows) + shown) / 2
        if not any(abs(value - total) <= slack for total in sums):
            raise table.error(
                row,
                f"its total is {value:,f}, but the rows add up to "
                f"{sum(everything.sums.values(), Decimal(0)):,f}. Rows may be missing or changed. "
                "Correct the file, or remove that row.",
            )
    return kept


def _kind(row: Row, dates: int | None) -> str | None:
    """A `total`, a row that may be one if it equals the sum, or None."""
    labels = [cell for cell in row.cells if cell and not cell[0].isdigit()]
    if any(_ONLY_A_TOTAL.fullmatch(column_key(label)) for label in labels[:2]):
        return "total"
    day = row.at(dates)
    if _WORD.search(" ".join(row.cells)):
        is_dated = dates is None or (day and not _WORD.search(day))
        return "possible" if is_dated else "total"
    return None if day or any(re.search(r"[^\W\d]{4}", label) for label in labels) else "possible"


def _rounding_step(values: Sequence[Decimal | None], places: int | None) -> Decimal:
    if places is None:
        return Decimal(0)
    return Decimal(1).scaleb(min([-places, *(int(v.as_tuple().exponent) for v in values if v)]))
