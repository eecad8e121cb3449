"""Rows that sum other rows. They are checked, and never counted."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from tokenbook.reconcile.tables.grid import Row
from tokenbook.reconcile.tables.table import Table

# OpenAI's `gpt-5.4, total` is a type of token.
_WORD = re.compile(
    r"(?im)(?<!, )\b(sub-?)?totals?\b(?! tokens)|\bsum(me)?\b|\b(amount|balance) due"
    r"|[합소총누] ?계|총액|^[일월]?계$|공급가액|(청구|결제) ?금액|총합"
    r"|^총 ?(사용|이용)? ?(금액|[료액]|비용|요금)"
)
_BEFORE_TAX = re.compile(r"(?i)sub-?total|공급가액")
_LETTERS = re.compile(r"[a-zA-Z]{2}|[가-힣]")
_NOTE = "Its totals agree with its rows, and are not counted."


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
    items: Sequence[str] | None = None,
) -> list[int]:
    """The indexes of the rows that are not totals.

    `places` are those to which each row may have been rounded, at least; None for counts. A role
    is usage, credit, tax or top-up.
    """
    roles = roles or ["usage"] * len(rows)
    kinds = [_kind(row, dates, items[i] if items else None) for i, row in enumerate(rows)]
    days = [row.at(dates) for row in rows if _is_dated(row, dates)]
    if all(kinds) and len(days) == len(set(days)):
        # A table of daily or monthly totals has no other rows.
        kinds = [None if _is_dated(r, dates) else k for r, k in zip(rows, kinds, strict=True)]
    used = [i for i, role in enumerate(roles) if role == "usage"]
    if items and used and all(kinds[i] for i in used) and _BEFORE_TAX.search(items[used[0]]):
        kinds[used[0]] = None  # The foot of an invoice, copied without its rows.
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
    for row, value, next_run, earlier, count in claims:
        sums = [*earlier, *runs[next_run].candidates(), *everything.candidates()]
        shown = max(step, _rounding_step([value], places))
        slack = (step * (count or everything.rows) + shown) / 2
        if not any(abs(value - total) <= slack for total in sums):
            raise table.error(
                row,
                f"its total is {value:,f}, but the rows add up to "
                f"{sum(everything.sums.values(), Decimal(0)):,f}. Rows may be missing or changed. "
                "Correct the file, or remove that row.",
            )
    if claims and _NOTE not in table.notes:
        table.notes.append(_NOTE)
    return kept


def _is_dated(row: Row, dates: int | None) -> bool:
    return dates is None or bool(row.at(dates) and not _WORD.search(row.at(dates)))


def _kind(row: Row, dates: int | None, item: str | None) -> str | None:
    """`total`; `possible` for a row that is one only if it equals the sum; or None."""
    words = [cell for cell in row.cells if _LETTERS.search(cell)]
    is_named = bool(_WORD.search("\n".join(words)))
    if dates is not None and not _is_dated(row, dates):
        return "total" if is_named else None if item or words[1:] else "possible"
    if is_named:
        is_bare = dates is None or (not item and len(words) <= 2)
        if _WORD.search(item or (words[0] if is_bare or _is_only_the_word(words[0]) else "")):
            return "total"
        # In a dated row that is filled in, the word may be part of a workspace's name or a memo.
        return "possible" if is_bare or any(map(_is_only_the_word, words)) else None
    return None if dates is not None or words else "possible"


def _is_only_the_word(cell: str) -> bool:
    return not _LETTERS.search(re.sub(r"(?i)grand|daily|monthly", "", _WORD.sub("", cell)))


def _rounding_step(values: Sequence[Decimal | None], places: int | None) -> Decimal:
    if places is None:
        return Decimal(0)
    return Decimal(1).scaleb(min([-places, *(int(v.as_tuple().exponent) for v in values if v)]))
