"""Looks into the calls behind a statement: what caused a loss, and which costs are lower bounds."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tokenbook.ledger.query import Filter, Group
from tokenbook.reconcile.statement.allocation import Allocator
from tokenbook.reconcile.statement.build import MonthData, account_query
from tokenbook.reconcile.statement.result import CallSpend, Statement

CAUSE_FIELDS = ("feature", "model")


class Cause(NamedTuple):
    """The feature and the model that cost a customer the most together."""

    feature: str | None
    model: str | None
    nanos: int


def text_of(value: object) -> str | None:
    return None if value is None else str(value)


def main_causes(
    statement: Statement, data: MonthData, customers: Collection[str | None]
) -> dict[str | None, Cause]:
    by = tuple(dict.fromkeys((*statement.options.by, *CAUSE_FIELDS)))
    feature, model = map(by.index, CAUSE_FIELDS)
    # A rule may assign untagged calls to one of the customers.
    only = Filter(by[0], tuple({"", *filter(None, customers)}))
    costs = Counter[tuple[str | None, ...]]()
    for cell, nanos in _cells(statement, data, by, "cost_nanos", only) if customers else ():
        costs[text_of(cell[0]), text_of(cell[feature]), text_of(cell[model])] += nanos
    causes: dict[str | None, Cause] = {}
    for (customer, *names), nanos in costs.items():
        cause, best = Cause(names[0], names[1], nanos), causes.get(customer)
        if not best or nanos > best.nanos or (nanos == best.nanos and str(cause) < str(best)):
            causes[customer] = cause
    return {customer: causes[customer] for customer in customers if customer in causes}


def partly_priced(statement: Statement, data: MonthData) -> set[str | None]:
    """Return the customers with a call whose cost is a lower bound."""
    spends = (share.spend for s in statement.sections for share in s.division.shares)
    if not any(spend.not_priced > spend.unknown for spend in spends):
        return set()
    return {
        text_of(cell[0]) for cell, _ in _cells(statement, data, statement.options.by, "partial")
    }


def _cells(
    statement: Statement, data: MonthData, by: Sequence[str], measure: str, *where: Filter
) -> Iterator[tuple[Group, int]]:
    """Sum one measure of the statement's calls, after the rules have assigned the untagged ones."""
    options = replace(statement.options, by=tuple(by), allocate=False)
    for section in statement.sections:
        allocator = Allocator(options, data.rules, section.provider, section.account)
        query = account_query(section.provider, section.account, section.span, allocator.fields)
        sums = data.calls.sums(replace(query, where=(*query.where, *where)), [measure])
        spends = {cell: CallSpend(nanos=total) for cell, (total,) in sums.items() if total}
        for cell, spend in allocator.assign(spends).items():
            yield cell, spend.nanos
