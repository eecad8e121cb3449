"""What `savings` answers."""

from datetime import date
from typing import Any, Literal

import msgspec

from tokenbook.ledger.query import Query
from tokenbook.model.money import usd_text
from tokenbook.reports.report import Report, ReportLine

MONTH_DAYS = 30

Certainty = Literal["sure", "guess", "changes_answers"]
HEADINGS: dict[Certainty, str] = {
    "sure": "Sure: paid for and not used",
    "guess": "The same answers, if a guess holds",
    "changes_answers": "These change the answers",
}


class SavingSource(msgspec.Struct, frozen=True):
    """The part of a finding that is one feature's calls to one model."""

    provider: str
    model: str | None
    feature: str | None
    # What the calls would move to, such as a tier or a model, or how they ended.
    detail: str | None
    calls: int
    saved_nanos: int
    monthly_nanos: int
    # As `--where` takes them. They keep every call counted here, and may keep others like it.
    where: tuple[str, ...]


class SavingFinding(msgspec.Struct, frozen=True):
    lever: str
    title: str
    certainty: Certainty
    calls: int
    saved_nanos: int
    monthly_nanos: int
    next_step: str
    assumptions: tuple[str, ...]
    where: tuple[str, ...]
    # Largest first.
    sources: tuple[SavingSource, ...]


class TopModel(msgspec.Struct, frozen=True):
    """The model with the most of something: nano-dollars, or input and output tokens."""

    model: str | None
    amount: int
    total: int


class CacheEffect(msgspec.Struct, frozen=True):
    """What caching has done, against sending the same tokens as plain input."""

    read_saved_nanos: int
    # What writes cost beyond plain input, and storage.
    fee_nanos: int

    @property
    def net_nanos(self) -> int:
        return self.read_saved_nanos - self.fee_nanos


class Savings(msgspec.Struct, frozen=True):
    # With both dates filled in.
    query: Query
    # The days that a month is scaled from: those of the period that the ledger has seen.
    first_day: date
    days: int
    # The period's totals by model, dearest first.
    models: Report
    monthly_cost_nanos: int | None
    most_cost: TopModel | None
    most_tokens: TopModel | None
    # Largest first. No dollar is in two of them, so they can be added.
    findings: tuple[SavingFinding, ...]
    cache: CacheEffect
    # Calls with a cost that the price book does not give, and so cannot vary.
    not_repriced_calls: int
    # How the month is scaled, and what was left out.
    notes: tuple[str, ...]

    @property
    def total(self) -> ReportLine:
        return self.models.total

    @property
    def not_priced_calls(self) -> int:
        return self.total.totals.calls - self.total.totals.priced

    @property
    def first(self) -> SavingFinding | None:
        """What to try first: the largest saving that keeps the answers, if there is one."""
        return min(self.findings, key=lambda f: f.certainty == "changes_answers", default=None)

    def of(self, certainty: Certainty) -> list[SavingFinding]:
        return [finding for finding in self.findings if finding.certainty == certainty]

    def monthly_nanos(self, certainty: Certainty) -> int:
        return sum(finding.monthly_nanos for finding in self.of(certainty))

    def to_json(self) -> dict[str, Any]:
        cost, tokens, models = self.most_cost, self.most_tokens, self.models.to_json()
        document = {
            "since": self.query.since,
            "until": self.query.until,
            "timezone": models["timezone"],
            "scaled_from": {"first_day": self.first_day, "days": self.days},
            "total": models["total"],
            "models": models["rows"],
            "monthly_cost_nanos": self.monthly_cost_nanos,
            "most_cost": cost and {"model": cost.model, "cost_nanos": cost.amount},
            "most_tokens": tokens and {"model": tokens.model, "tokens": tokens.amount},
            "first": self.first and self.first.lever,
            "findings": self.findings,
            "by_certainty": {c: {"monthly_nanos": self.monthly_nanos(c)} for c in HEADINGS},
            "cache": msgspec.structs.asdict(self.cache) | {"net_nanos": self.cache.net_nanos},
            "not_priced_calls": self.not_priced_calls,
            "not_repriced_calls": self.not_repriced_calls,
            "notes": self.notes,
        }
        return dict(_in_dollars(msgspec.to_builtins(document)))


def _in_dollars(value: Any) -> Any:
    """Each `_nanos` field becomes a `_usd` one."""
    if isinstance(value, list | tuple):
        return list(map(_in_dollars, value))
    if not isinstance(value, dict):
        return value
    fields = {}
    for name, given in value.items():
        if name.endswith("_nanos"):
            fields[name.replace("_nanos", "_usd")] = None if given is None else usd_text(given)
        else:
            fields[name] = _in_dollars(given)
    return fields
