"""Holds the ledger's rows against the upstream's log and what the callers saw."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal

import msgspec

from faults.caller import STUCK, WHOLE
from faults.replies import reply_id
from faults.script import BUDGET_USD, MODEL

RULES = {
    "lost": "requests that the upstream received, with no row",
    "doubled": "calls with more than one row",
    "resent": "requests that the upstream received twice",
    "unfinished": "replies that the caller got whole, with no `final` row",
    "wrong": "rows with other counts, cost or names than the upstream's",
    "free": "rows that are `none` or $0 for a call that may have been billed",
    "invented": "rows with counts that the upstream did not send",
    "pending": "rows left `pending`",
    "overspent": "allowances that were passed",
    "stuck": "callers left waiting",
    "unsound": "faults in `doctor`, the report's total, the holds or the log",
}


class Row(msgspec.Struct, frozen=True, gc=False):
    session: str
    provider: str
    model: str | None
    response_id: str | None
    usage_status: str
    usage_note: str | None
    cost_status: str
    error: str | None
    input_tokens: int | None
    cache_read_tokens: int | None
    output_tokens: int | None
    cost_usd: Decimal | None

    @property
    def nanos(self):
        return None if self.cost_usd is None else self.cost_usd * 10**9


@dataclass
class Evidence:
    visits: list = field(default_factory=list)
    # What each caller saw, by its call's number.
    outcomes: dict = field(default_factory=dict)
    # Calls that ended around a kill on a full disk. Their rows may be `missing`.
    past_saving: set = field(default_factory=set)
    rows: list = field(default_factory=list)
    report_total: dict = field(default_factory=dict)
    # What `doctor`, `budgets` and the logs showed to be wrong.
    complaints: list = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    kills: int = 0


def audit(evidence):
    """The breaches of each rule."""
    breaches = {rule: [] for rule in RULES}
    for rule, example in _breaches(evidence):
        breaches[rule].append(example)
    return breaches


def spend_by_allowance(visits):
    """As the upstream would bill it, whatever the ledger knows."""
    spent = Counter()
    for visit in visits:
        if visit.call.allowance and visit.may_be_billed:
            spent[visit.call.allowance] += visit.call.counts.nanos
    return spent


def _breaches(evidence):
    rows, visits, spent = defaultdict(list), {}, spend_by_allowance(evidence.visits)
    for row in evidence.rows:
        rows[int(row.session)].append(row)
    for visit in evidence.visits:
        call = visit.call
        if visits.setdefault(call.number, visit) is not visit:
            yield "resent", call
        if call.number not in rows:
            yield "lost", call
    for number, found in rows.items():
        visit = visits.get(number)
        if len(found) > 1:
            yield "doubled", found
        is_owed = evidence.outcomes.get(number) == WHOLE and number not in evidence.past_saving
        for row in found:
            for rule in _rules_broken(row, visit, is_owed):
                yield rule, (row, visit)
    yield from (("overspent", each) for each in spent.items() if each[1] > BUDGET_USD * 10**9)
    yield from (("stuck", each) for each in evidence.outcomes.items() if each[1] == STUCK)
    yield from (("unsound", complaint) for complaint in evidence.complaints)
    total = evidence.report_total
    summed = len(evidence.rows), sum(row.cost_usd or 0 for row in evidence.rows)
    if (total["calls"], Decimal(total["cost_usd"])) != summed:
        yield "unsound", f"the rows add up to {summed}, and the report to {total}"


def _rules_broken(row, visit, is_owed):
    if row.usage_status == "pending":
        yield "pending"
    if not (visit and visit.may_be_billed):
        if row.nanos or row.usage_status == "final":
            yield "invented"
        return
    call = visit.call
    if row.usage_status == "none" or row.nanos == 0:
        yield "free"
    if row.usage_status != "final":
        if is_owed and visit.sent_counts:
            yield "unfinished"
        if row.cost_status not in ("partial", "unknown") or (row.nanos or 0) > call.counts.nanos:
            yield "wrong"
    elif not visit.sent_counts:
        yield "invented"
    elif (
        (row.input_tokens, row.cache_read_tokens, row.output_tokens) != call.counts
        or (row.nanos, row.cost_status) != (call.counts.nanos, "priced")
        or (row.provider, row.model, row.response_id)
        != (call.provider, MODEL, reply_id(call.number))
    ):
        yield "wrong"
