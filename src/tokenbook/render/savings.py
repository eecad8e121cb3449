"""Renders the suggested savings as text."""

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

_MAX_SOURCES = 3
_PROSE_WIDTH = 100
_INDENT = "   "


def savings_text(savings: Savings, max_width: int | None = None) -> str:
    width = min(max_width or _PROSE_WIDTH, _PROSE_WIDTH)
    blocks = [_wrap(_headlines(savings), width)]
    ranked = [finding for certainty in HEADINGS for finding in savings.of(certainty)]
    if ranked:
        blocks.append(_ranking_table(savings, max_width))
    for number, finding in enumerate(ranked, 1):
        blocks.append("\n".join(_details(savings, number, finding, width)))
    blocks.append(_wrap(savings.notes, width))
    return "\n\n".join(blocks)


def _dollars(nanos: int) -> str:
    return tables.format_amounts([nanos])[0]


def _wrap(sentences: Iterable[str], width: int, indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(width, indent, indent + "  ", break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(sentence)) for sentence in sentences)


def _top_model_text(what: str, top: TopModel, amount: str) -> str:
    share = f"{top.amount / top.total:.0%}"
    return f"Most {what}: {top.model or '(none)'}, {amount} ({share})."


def _headlines(savings: Savings) -> Iterator[str]:
    cost, monthly, query = savings.total.cost_nanos, savings.monthly_cost_nanos, savings.query
    totals = savings.total.totals
    calls = f"{totals.calls:,} calls from {query.since} to {query.until}"
    if cost is None or monthly is None:
        yield f"{calls}, of unknown cost."
    else:
        bound = "at least " if totals.partial or totals.unknown else ""
        bound = bound or ("about " if totals.estimated else "")
        scaled = "" if monthly == cost else f", which is {_dollars(monthly)} a month"
        yield f"{calls} cost {bound}{_dollars(cost)}{scaled}."
    if savings.most_cost:
        yield _top_model_text("cost", savings.most_cost, _dollars(savings.most_cost.amount))
    if savings.most_tokens:
        yield _top_model_text(
            "tokens", savings.most_tokens, tables.format_short_count(savings.most_tokens.amount)
        )
    cache = savings.cache
    if cache.read_saved_nanos or cache.fee_nanos:
        verb = "saved" if cache.net_nanos >= 0 else "lost"
        yield (
            f"Caching has {verb} {_dollars(abs(cache.net_nanos))}: reads saved "
            f"{_dollars(cache.read_saved_nanos)}, and fees cost {_dollars(cache.fee_nanos)}."
        )
    if first := savings.first:
        yield f"Try first: {first.title}, for {_dollars(first.monthly_nanos)} a month."
    else:
        yield "No saving was found."


def _ranking_table(savings: Savings, max_width: int | None) -> str:
    rows: list[tuple[str, str, int | None, int | None]] = []
    number = 0
    for certainty, heading in HEADINGS.items():
        if findings := savings.of(certainty):
            rows.append(("", heading, None, None))
        for finding in findings:
            number += 1
            rows.append((str(number), f"  {finding.title}", finding.calls, finding.monthly_nanos))
    rows.append(("", "all together", None, sum(f.monthly_nanos for f in savings.findings)))
    numbers, titles, calls, nanos = map(list, zip(*rows, strict=True))
    monthly = savings.monthly_cost_nanos

    def cells(values: list[int | None], texts: list[str]) -> list[str]:
        return ["" if value is None else text for value, text in zip(values, texts, strict=True)]

    shares = [f"{(amount or 0) / (monthly or 1):.1%}" for amount in nanos]
    columns = [
        TextColumn("#", numbers),
        TextColumn("saving", titles, numeric=False, shrinks=True),
        TextColumn("calls", cells(calls, list(map(tables.format_count, calls))), expendable=2),
        TextColumn("a month", cells(nanos, tables.format_amounts(nanos))),
        TextColumn("of cost", cells(nanos, shares), expendable=1),
    ]
    return tables.table_text(columns, True, max_width)


def _source_text(source: SavingSource) -> str:
    detail = f" ({source.detail})" if source.detail else ""
    names = f"{source.feature or UNTAGGED_LABEL} on {source.model or '(none)'}{detail}"
    return f"{names} {_dollars(source.monthly_nanos)}"


def _details(savings: Savings, number: int, finding: SavingFinding, width: int) -> Iterator[str]:
    top, *others = finding.sources
    sources = "; ".join(map(_source_text, finding.sources[:_MAX_SOURCES]))
    if (more := len(finding.sources) - _MAX_SOURCES) > 0:
        sources += f"; {more:,} more"
    target = f" for {top.feature or UNTAGGED_LABEL} on {top.model}" if others else ""
    sentences = (
        f"From: {sources}",
        f"Next{target}: {finding.next_step}",
        f"Assumes: {' '.join(finding.assumptions)}",
    )
    yield f"{number}. {finding.title}: {_dollars(finding.monthly_nanos)} a month"
    yield _wrap(sentences, width, _INDENT)
    # The command is not wrapped, so that it can be copied.
    period = ["--since", str(savings.query.since), "--until", str(savings.query.until)]
    conditions = [word for condition in top.where for word in ("--where", condition)]
    zone = ["--tz", str(savings.query.zone)]
    yield _INDENT + printable(shlex.join(["tokenbook", "calls", *period, *zone, *conditions]))
