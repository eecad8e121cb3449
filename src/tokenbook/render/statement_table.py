"""A statement for the terminal."""

from collections.abc import Sequence

from tokenbook.reconcile.statement import Statement
from tokenbook.render import statement_lines as words
from tokenbook.render.statement_lines import Line
from tokenbook.render.tables import Column, count, printable, table_text

_ABSENT = {"remainder": "no bill", "vat": "not stated"}


def statement_text(statement: Statement, room: int | None) -> str:
    terms = statement.terms
    by, currency = " / ".join(terms.by), terms.money.currency
    parts = [words.heading(terms)]
    for section in statement.sections:
        parts.append(
            f"{printable(words.account_name(section))}\n{words.boundaries(section, terms)}"
        )
        parts.append(_table(words.section_lines(section), by, currency, room))
        if bridge := words.bridge_lines(section, terms):
            parts.append(_table(bridge, "bridge to your month", currency, room))
        parts.append("\n".join(map(printable, section.notes)))
    if len(statement.sections) > 1:
        parts += ["All providers", _table(words.summary_lines(statement), by, currency, room)]
    return "\n\n".join(parts)


def _table(lines: Sequence[Line], title: str, currency: str, room: int | None) -> str:
    amounts = [
        _ABSENT.get(line.kind, "unknown") if line.amount is None else f"{line.amount:,f}"
        for line in lines
    ]
    columns = [
        Column(title, [printable(line.label) for line in lines], numeric=False, shrinks=True),
        Column("calls", [count(line.spend.calls) if line.spend else "" for line in lines]),
        Column("not priced", [count(x.spend.not_priced) if x.spend else "" for x in lines]),
        Column(currency, amounts),
    ]
    return table_text(columns, True, room)
