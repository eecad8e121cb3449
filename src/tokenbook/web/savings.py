"""What `tokenbook savings` answers, with a link from each finding."""

from datetime import date

from pydantic import Field

from tokenbook.ledger.query import Query
from tokenbook.reports.savings.result import Certainty
from tokenbook.services.context import AppContext
from tokenbook.services.reports import find_savings
from tokenbook.web.schemas import Amount, Answer, Figures, Group
from tokenbook.web.scope import Scope


class Saving(Answer):
    calls: int
    saved_usd: Amount
    monthly_usd: Amount
    where: list[str]
    link: str = Field(description="It has every call counted here, and may have others like them.")


class Source(Saving):
    provider: str
    model: str | None
    feature: str | None
    detail: str | None


class Finding(Saving):
    lever: str
    title: str
    certainty: Certainty
    next_step: str
    assumptions: list[str]
    sources: list[Source]


class CacheEffect(Answer):
    read_saved_usd: Amount
    fee_usd: Amount
    net_usd: Amount


class Monthly(Answer):
    monthly_usd: Amount


class Savings(Answer):
    since: date
    until: date
    total: Figures
    monthly_cost_usd: Amount | None
    most_cost: Group | None = Field(description="The model with the most cost.")
    most_tokens: Group | None
    first: str | None = Field(description="The `lever` to try first.")
    findings: list[Finding] = Field(description="No dollar is in two of them.")
    by_certainty: dict[Certainty, Monthly]
    cache: CacheEffect
    notes: list[str]


def savings(books: AppContext, query: Query) -> Savings:
    found = find_savings(books, query)
    scope, fields = Scope(found.query, books.prices.settings.zone), found.to_json()
    for finding in fields["findings"]:
        for part in (finding, *finding["sources"]):
            part["link"] = scope.link_instead(part["where"])
    lines = {line.group[0]: line for line in found.models.lines}
    for name, leader in (("most_cost", found.most_cost), ("most_tokens", found.most_tokens)):
        if leader:
            own = scope.only("model", leader.model)
            fields[name] = Group.of(lines[leader.model], own, value=leader.model)
    return Savings.model_validate(fields | {"total": Figures.of(found.total, scope)})
