"""The parts that several answers share. Their fields are those of the commands' JSON."""

from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema

from tokenbook.ledger.query import Query
from tokenbook.model.call import FIELD_DIMENSIONS, PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.model.money import usd
from tokenbook.reports.rankings import COST_MEASURES, total_line
from tokenbook.reports.report import SUMMARIES_NOTE, ReportLine, pruning_notes
from tokenbook.services.context import AppContext
from tokenbook.web.scope import Scope

_CALLS_FOR_TAGS = 200

Amount = Annotated[
    Decimal,
    PlainSerializer("{:f}".format),
    WithJsonSchema({"type": "string", "pattern": r"^-?\d+(\.\d+)?$", "examples": ["0.0125"]}),
]
Link = Annotated[str, Field(description="The page of the calls behind it. Its JSON is under /api.")]


def dollars(nanos: int | None) -> Decimal | None:
    return None if nanos is None else usd(nanos)


class Answer(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)


class Problem(Answer):
    error: str


class StatusCounts(Answer):
    priced: int
    estimated: int
    partial: int
    unknown: int


class Spend(Answer):
    """What some calls cost, and how sure that is."""

    calls: int
    cost_usd: Amount | None
    cost_status: StatusCounts
    link: Link

    @classmethod
    def of(cls, line: ReportLine, scope: Scope, **more: Any) -> Self:
        return cls(**line.figures(), link=scope.link(), **more)

    @classmethod
    def read(cls, books: AppContext, scope: Scope) -> Self:
        return cls.of(total_line(books.store, scope.query, COST_MEASURES), scope)


class Figures(Spend):
    """Totals of some calls. What is not known is null."""

    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    free_list_usd: Amount
    subscription_calls: int
    subscription_list_usd: Amount | None
    subscription_status: StatusCounts
    errors: int
    mean_latency_ms: int | None
    mean_first_token_ms: int | None

    @classmethod
    def read(cls, books: AppContext, scope: Scope) -> Self:
        return cls.of(total_line(books.store, scope.query), scope)


class Group(Figures):
    """The calls that share a value, or with `is_rest` all those that are in no other group."""

    value: str | int | None
    is_rest: bool = False


class Selected(Answer):
    """An answer about the calls that the address selects."""

    since: date | None
    until: date | None
    timezone: str
    total: Figures
    dimensions: list[str] = Field(description="What to group or filter by, with the latest tags.")
    is_ledger_empty: bool
    notes: list[str]

    @staticmethod
    def fields(books: AppContext, scope: Scope, total: Figures) -> dict[str, Any]:
        query, latest = scope.query, books.store.page(Query(), _CALLS_FOR_TAGS)
        tags = sorted({TAG_PREFIX + name for call in latest for name in call.tags})
        pruned = [SUMMARIES_NOTE] * books.store.has_summaries(query)
        pruned += pruning_notes(books.store, query)
        return {
            "since": query.since,
            "until": query.until,
            "timezone": str(query.zone),
            "total": total,
            "dimensions": [*PERIOD_DIMENSIONS, *FIELD_DIMENSIONS, *tags],
            "is_ledger_empty": not latest,
            "notes": list(filter(None, [*pruned, books.prices.catalog.age_warning])),
        }
