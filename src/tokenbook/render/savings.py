"""Savings as text for people."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator

from tokenbook.render import tables
from tokenbook.render.tables import TextColumn, printable
from tokenbook.reports.queries import UNTAGGED_LABEL
from tokenbook.reports.savings.result import (
    HEADINGS,
    SavingFinding,
    Savings,
    SavingSource,
    TopModel,
)

_MOST_SOURCES = 3
_PROSE_WIDTH = 100
_INDENT = "   "


def savings_text(found: Savings, room: int | None = None) -> str:
    width = min(room or _PROSE_WIDTH, _PROSE_WIDTH)
    blocks = [_wrapped(_headlines(found), width)]
    ranked = [finding for certainty in HEADINGS for finding in found.of(certainty)]
    if ranked:
        blocks.append(_ranking(found, room))
    for number, finding in enumerate(ranked, 1):
        blocks.append("\n".join(_details(found, number, finding, width)))
    blocks.append(_wrapped(found.notes, width))
    return "\n\n".join(blocks)


def _dollars(nanos: int) -> str:
    return tables.format_amounts([nanos])[0]


def _wrapped(sentences: Iterable[str], width: int, indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(width, indent, indent + "  ", break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(sentence)) for sentence in sentences)


def _lead(what: str, leader: TopModel, amount: str) -> str:
    share = f"{leader.amount / leader.total:.0%}"
    return f"Most {what}: {leader.model or '(none)'}, {amount} ({share})."


def _headlines(found: Savings) -> Iterator[str]:
    cost, pace, query = found.total.cost_nanos, found.monthly_cost_nanos, found.query
    totals = found.total.totals
    calls = f"{totals.calls:,} calls from {query.since} to {query.until}"
    if cost is None or pace is None:
        yield f"{calls}, of unknown cost."
    else:
        bound = "at least " if totals.partial or totals.unknown else ""
        bound = bound or ("about " if totals.estimated else "")
        scaled = "" if pace == cost else f", which is {_dollars(pace)} a month"
        yield f"{calls} cost {bound}{_dollars(cost)}{scaled}."
    if found.most_cost:
        yield _lead("cost", found.most_cost, _dollars(found.most_cost.amount))
    if found.most_tokens:
        yield _lead(
            "tokens", found.most_tokens, tables.format_short_count(found.most_tokens.amount)
        )
    cache = found.cache
    if cache.read_saved_nanos or cache.fee_nanos:
        verb = "saved" if cache.net_nanos >= 0 else "lost"
        yield (
            f"Caching has {verb} {_dollars(abs(cache.net_nanos))}: reads saved "
            f"{_dollars(cache.read_saved_nanos)}, and fees cost {_dollars(cache.fee_nanos)}."
        )
    if first := found.first:
        yield f"Try first: {first.title}, for {_dollars(first.monthly_nanos)} a month."
    else:
        yield "No saving was found."


def _ranking(found: Savings, room: int | None) -> str:
    rows: list[tuple[str, str, int | None, int | None]] = []
    number = 0
    for certainty, heading in HEADINGS.items():
        if findings := found.of(certainty):
            rows.append(("", heading, None, None))
        for finding in findings:
            number += 1
            rows.append((str(number), f"  {finding.title}", finding.calls, finding.monthly_nanos))
    rows.append(("", "all together", None, sum(f.monthly_nanos for f in found.findings)))
    numbers, titles, calls, nanos = map(list, zip(*rows, strict=True))
    pace = found.monthly_cost_nanos

    def cells(values: list[int | None], texts: list[str]) -> list[str]:
        return ["" if value is None else text for value, text in zip(values, texts, strict=True)]

    shares = [f"{(amount or 0) / (pace or 1):.1%}" for amount in nanos]
    columns = [
        TextColumn("#", numbers),
        TextColumn("saving", titles, numeric=False, shrinks=True),
        TextColumn("calls", cells(calls, list(map(tables.format_count, calls))), expendable=2),
        TextColumn("a month", cells(nanos, tables.format_amounts(nanos))),
        TextColumn("of cost", cells(nanos, shares), expendable=1),
    ]
    return tables.table_text(columns, True, room)


def _source(source: SavingSource) -> str:
    detail = f" ({source.detail})" if source.detail else ""
    names = f"{source.feature or UNTAGGED_LABEL} on {source.model or '(none)'}{detail}"
    return f"{names} {_dollars(source.monthly_nanos)}"


def _details(found: Savings, number: int, finding: SavingFinding, width: int) -> Iterator[str]:
    top, *others = finding.sources
    sources = "; ".join(map(_source, finding.sources[:_MOST_SOURCES]))
    if (more := len(finding.sources) - _MOST_SOURCES) > 0:
        sources += f"; {more:,} more"
    target = f" for {top.feature or UNTAGGED_LABEL} on {top.model}" if others else ""
    sentences = (
        f"From: {sources}",
        f"Next{target}: {finding.next_step}",
        f"Assumes: {' '.join(finding.assumptions)}",
    )
    yield f"{number}. {finding.title}: {_dollars(finding.monthly_nanos)} a month"
    yield _wrapped(sentences, width, _INDENT)
    # On one line, so that it can be copied.
    period = ["--since", str(found.query.since), "--until", str(found.query.until)]
    conditions = [word for condition in top.where for word in ("--where", condition)]
    zone = ["--tz", str(found.query.zone)]
    yield _INDENT + printable(shlex.join(["tokenbook", "calls", *period, *zone, *conditions]))
