"""The search box, which finds calls by an id, and users, sessions and tags by part of a name."""

from typing import Annotated

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Filter, Query, Totals
from tokenbook.model.call import TAG_PREFIX
from tokenbook.reports.report import COST_MEASURES, ReportLine
from tokenbook.services.context import AppContext
from tokenbook.services.dashboard.calls import ListedCall
from tokenbook.services.dashboard.figures import LinkedCost, derive, describe, select
from tokenbook.services.dashboard.selection import Selection

# Ids are often copied from JSON or from a log, together with their quotes.
_AROUND_AN_ID = " \t\r\n\"'`,"


class Match(LinkedCost):
    """A value that contains the text, with the total of its calls over all time."""

    dimension: Annotated[str, describe("A field, or tag:NAME.")]
    value: str
    subscription_calls: int


class SearchResult(msgspec.Struct):
    """What matches, at any time. An equal name comes first, and then the latest used."""

    q: str
    timezone: str
    calls: Annotated[list[ListedCall], describe("By call id, response id or request id, in full.")]
    users: list[Match]
    sessions: list[Match]
    features: list[Match]
    models: list[Match]
    tags: list[Match]
    has_more: Annotated[bool, describe("Some field has more than `limit` matches.")]

    @property
    def names(self) -> list[Match]:
        return [*self.users, *self.sessions, *self.features, *self.models, *self.tags]

    def only_call(self) -> str | None:
        """Return the id of the call that was found, if nothing else was."""
        return self.calls[0].id if len(self.calls) == 1 and not self.names else None


def search_ledger(context: AppContext, typed: str, limit: int) -> SearchResult:
    store, text, zone = context.store, typed.strip(), context.settings.zone
    everything, has_more = select(context, Query(zone=zone)), False
    # No name has a NUL, and SQLite would end its pattern there.
    is_searchable = bool(text) and "\0" not in text

    def matches(*dimensions: str) -> list[Match]:
        nonlocal has_more
        found = []
        for dimension in dimensions if is_searchable else ():
            values = store.search(everything.query, dimension, text, limit + 1)
            has_more |= len(values) > limit
            found += _with_totals(context, everything, dimension, values[:limit])
        return sorted(found, key=lambda match: len(match.value) > len(text))

    calls = store.find(text.strip(_AROUND_AN_ID) or text)[::-1] if is_searchable else []
    tags = sorted(store.tag_names(everything.query)) if is_searchable else []
    tags = [TAG_PREFIX + name for name in tags]
    if is_searchable:
        store.will_read(Query(("user", "session", "feature", "model", *tags)), ())
    return SearchResult(
        q=text,
        timezone=str(zone),
        calls=[derive(ListedCall, call) for call in calls[:limit]],
        users=matches("user"),
        sessions=matches("session"),
        features=matches("feature"),
        models=matches("model"),
        tags=matches(*tags),
        has_more=has_more or len(calls) > limit,
    )


def _with_totals(
    context: AppContext, everything: Selection, dimension: str, values: list[str]
) -> list[Match]:
    if not values:
        return []
    query = replace(everything.query, by=(dimension,), where=(Filter(dimension, tuple(values)),))
    sums = context.store.sums(query, COST_MEASURES)

    def match(value: str) -> Match:
        totals = Totals(**dict(zip(COST_MEASURES, sums[(value,)], strict=True)))
        calls = everything.only(dimension, value)
        return Match.build(
            ReportLine((), totals).figures(), calls, dimension=dimension, value=value
        )

    return [match(value) for value in values if (value,) in sums]
