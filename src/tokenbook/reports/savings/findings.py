"""Turns the cells of a period into findings, each with the filter that lists its calls."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tokenbook.ledger.query import Filter
from tokenbook.model.money import divide_half_even
from tokenbook.reports.savings.chain import LEVERS
from tokenbook.reports.savings.levers.prefixes import PREFIXES
from tokenbook.reports.savings.levers.unread_writes import (
    SOME_UNREAD_WRITES,
    SURE_FROM_PERCENT,
    UNREAD_WRITES,
)
from tokenbook.reports.savings.plan import Lever
from tokenbook.reports.savings.result import MONTH_DAYS, Finding, Source
from tokenbook.reports.savings.tally import CACHE_FEES, CELL_FIELDS, Case, Cell

_Key = tuple[str, str | None, str | None, str | None]


def monthly(nanos: int, days: int) -> int:
    return divide_half_even(nanos * MONTH_DAYS, days)


def rank_findings(cells: list[Cell], days: int, asked: Sequence[Filter]) -> tuple[Finding, ...]:
    """Largest first."""
    by_lever: dict[str, Counter[tuple[str | None, ...]]] = defaultdict(Counter)
    for cell in cells:
        by_lever[cell.lever][cell.provider, cell.model, cell.feature] += cell.nanos
    caching, unread, fees = (by_lever[n] for n in (PREFIXES.name, UNREAD_WRITES.name, CACHE_FEES))
    sums: dict[str, dict[_Key, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for cell in cells:
        group, name = (cell.provider, cell.model, cell.feature), cell.lever
        if name == UNREAD_WRITES.name and unread[group] * 100 < fees[group] * SURE_FROM_PERCENT:
            name = SOME_UNREAD_WRITES.name
        if cell.case is Case.ALWAYS or (cell.case is Case.CACHED) == (caching[group] > 0):
            total = sums[name][*group, cell.detail]
            total[0] += cell.calls
            total[1] += cell.nanos
    levers = (lever for lever in (*LEVERS, SOME_UNREAD_WRITES) if sums[lever.name])
    found = [_finding(lever, sums[lever.name], days, asked) for lever in levers]
    return tuple(sorted(found, key=lambda finding: -finding.saved_nanos))


def _finding(
    lever: Lever, sums: dict[_Key, list[int]], days: int, asked: Sequence[Filter]
) -> Finding:
    sources = [
        Source(*key, calls, nanos, monthly(nanos, days), _where(lever, [key], asked))
        for key, (calls, nanos) in sorted(
            sums.items(), key=lambda item: (-item[1][1], str(item[0]))
        )
    ]
    top = sources[0]
    return Finding(
        lever.name,
        lever.title,
        lever.certainty,
        sum(source.calls for source in sources),
        sum(source.saved_nanos for source in sources),
        sum(source.monthly_nanos for source in sources),
        lever.next_step(top.provider, top.model or "", top.detail),
        lever.assumptions,
        _where(lever, sums, asked),
        tuple(sources),
    )


def _where(lever: Lever, keys: Iterable[_Key], asked: Sequence[Filter]) -> tuple[str, ...]:
    columns = zip((*CELL_FIELDS, lever.detail_field), zip(*keys, strict=True), strict=True)
    own = {name: sorted({value or "" for value in values}) for name, values in columns if name}
    # Two conditions on one field would widen the list, and ours is the narrower.
    return (
        *(f"{name}={value}" for name, values in own.items() for value in values),
        *(
            f"{condition.dimension}{'!=' if condition.exclude else '='}{value}"
            for condition in asked
            if condition.dimension not in own
            for value in condition.values
        ),
    )
