"""The Insights page: the results of `explain` and `savings`, with a link from each figure."""

from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict, replace

from tokenbook.model.periods import to_ms
from tokenbook.render.explain import main_reason
from tokenbook.reports.explain import ChangeComponent, ChangeDriver, ExplainedPeriod, Explanation
from tokenbook.reports.savings.result import (
    CacheEffect,
    Certainty,
    ModelCost,
    ModelTokens,
    MonthlySaving,
    SavingFinding,
    Savings,
    SavingSource,
)
from tokenbook.services.context import AppContext
from tokenbook.services.dashboard.figures import (
    FilteredResult,
    GroupFigures,
    Link,
    LinkedFigures,
    describe,
)
from tokenbook.services.dashboard.selection import Selection
from tokenbook.services.reports import explain_change, find_savings


class ComparedPeriod(LinkedFigures):
    """One of the two periods that are compared."""

    since: date
    until: date
    cut_at: Annotated[datetime | None, describe("Set if the period ends within its last day.")]


class LinkedDriver(ChangeDriver, frozen=True, kw_only=True, omit_defaults=False):
    """A feature, user or model whose cost changed. `mostly` names the main cause."""

    mostly: str
    before_link: Link
    after_link: Link


class DriverList(msgspec.Struct):
    """The largest changes in one dimension, and the sum of the others."""

    largest: list[LinkedDriver]
    rest_change_usd: Decimal


class LinkedExplanation(msgspec.Struct):
    """Why spend changed between two periods."""

    before: ComparedPeriod
    after: ComparedPeriod
    change_usd: Decimal
    parts: Annotated[list[ChangeComponent], describe("They add up to `change_usd`.")]
    drivers: Annotated[dict[str, DriverList], describe("By feature, user and model.")]
    notes: list[str]


class _LinkedSaving(msgspec.Struct):
    calls: int
    saved_usd: Decimal
    monthly_usd: Decimal
    where: list[str]
    link: Annotated[str, describe("It lists every call counted here, and maybe similar ones.")]


class LinkedSavingSource(_LinkedSaving):
    """The part of a saving that comes from one feature's calls to one model."""

    provider: str
    model: str | None
    feature: str | None
    detail: str | None


class LinkedSavingFinding(_LinkedSaving):
    """One way to spend less. `lever` is its name."""

    lever: str
    title: str
    certainty: Certainty
    next_step: str
    assumptions: list[str]
    sources: list[LinkedSavingSource]


class LinkedSavings(msgspec.Struct):
    """The ways to spend less, largest first."""

    since: date
    until: date
    total: LinkedFigures
    monthly_cost_usd: Decimal | None
    most_cost: Annotated[GroupFigures | None, describe("The model with the highest cost.")]
    most_tokens: GroupFigures | None
    first: Annotated[str | None, describe("The `lever` of the finding to try first.")]
    findings: Annotated[list[LinkedSavingFinding], describe("They do not overlap, so they add up.")]
    by_certainty: dict[Certainty, MonthlySaving]
    cache: CacheEffect
    notes: list[str]


class Insights(FilteredResult):
    """Why spend changed, and what to cut first."""

    explain: LinkedExplanation
    savings: LinkedSavings


def find_insights(context: AppContext, selection: Selection, against: str | None) -> Insights:
    """Run `explain` and `savings`. Without dates, each uses its own default period."""
    selection = selection.between(selection.query.since, selection.query.until)
    explanation = _link_explanation(explain_change(context, selection.query, against), selection)
    savings = _link_savings(find_savings(context, selection.query), selection)
    totals = {name: getattr(explanation.after, name) for name in LinkedFigures.__struct_fields__}
    return Insights.build(
        context,
        selection.query,
        total=LinkedFigures(**totals),
        explain=explanation,
        savings=savings,
    )


def _link_explanation(explanation: Explanation, selection: Selection) -> LinkedExplanation:
    def link_period(period: ExplainedPeriod) -> tuple[ComparedPeriod, Selection]:
        days = {"since": period.since, "until": period.until}
        end_ms = to_ms(period.cut_at) if period.cut_at else None
        calls = selection.with_query(replace(selection.query, **days, end_ms=end_ms))
        return ComparedPeriod.build(period, calls, **days, cut_at=period.cut_at), calls

    before, earlier_calls = link_period(explanation.before)
    after, later_calls = link_period(explanation.after)
    drivers = {}
    for dimension, (largest, rest_usd) in explanation.drivers.items():
        linked = [
            LinkedDriver(
                **asdict(driver),
                mostly=main_reason(driver),
                before_link=earlier_calls.only(dimension, driver.name).link(),
                after_link=later_calls.only(dimension, driver.name).link(),
            )
            for driver in largest
        ]
        drivers[dimension] = DriverList(linked, rest_usd)
    return LinkedExplanation(
        before, after, explanation.change_usd, explanation.parts, drivers, explanation.notes
    )


def _link_savings(savings: Savings, selection: Selection) -> LinkedSavings:
    selection = selection.between(savings.since, savings.until)

    def with_link(saving: SavingFinding | SavingSource) -> dict[str, Any]:
        return asdict(saving) | {"link": selection.link_with_conditions(saving.where)}

    def link_finding(finding: SavingFinding) -> LinkedSavingFinding:
        fields = with_link(finding)
        fields["sources"] = [LinkedSavingSource(**with_link(source)) for source in finding.sources]
        return LinkedSavingFinding(**fields)

    def model_group(top: ModelCost | ModelTokens | None) -> GroupFigures | None:
        if top is None:
            return None
        figures = next(row for row in savings.models if row.model == top.model)
        calls = selection.only("model", top.model)
        return GroupFigures.build(figures, calls, value=top.model, is_rest=False)

    return LinkedSavings(
        since=savings.since,
        until=savings.until,
        total=LinkedFigures.build(savings.total, selection),
        monthly_cost_usd=savings.monthly_cost_usd,
        most_cost=model_group(savings.most_cost),
        most_tokens=model_group(savings.most_tokens),
        first=savings.first,
        findings=[link_finding(finding) for finding in savings.findings],
        by_certainty=savings.by_certainty,
        cache=savings.cache,
        notes=savings.notes,
    )
