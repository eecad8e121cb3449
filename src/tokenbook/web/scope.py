"""Some calls, and the address that shows them."""

import re
from collections.abc import Iterable
from datetime import date, tzinfo
from urllib.parse import quote, urlencode

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Filter, Query
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.periods import period_days
from tokenbook.reports.queries import parse_days


def address(path: str, parameters: Iterable[tuple[str, object]]) -> str:
    given = [(name, str(value)) for name, value in parameters if value is not None]
    return f"{path}?{urlencode(given, safe='=!:/', quote_via=quote)}" if given else path


def call_address(call_id: str, zone: str | None = None) -> str:
    return address(f"/calls/{quote(call_id, safe='')}", [("tz", zone)])


def field_name(dimension: str) -> str:
    """As a condition has it. A tag's name can hold the signs that would end it."""
    return re.sub(r"[=!%\s]", lambda sign: quote(sign[0]), dimension)


def errors_address(link: str) -> str:
    """Of the calls that a link leads to, those that failed."""
    return f"{link}{'&' if '?' in link else '?'}where=error!="


class Scope(msgspec.Struct, frozen=True):
    query: Query
    # The zone that an address need not name.
    home_zone: tzinfo

    def by(self, *dimensions: str) -> Query:
        return replace(self.query, by=dimensions)

    def between(self, since: date | None, until: date | None) -> "Scope":
        return replace(self, query=replace(self.query, since=since, until=until, end_ms=None))

    def only(self, dimension: str, *values: object) -> "Scope":
        """Its calls that have one of the values. None stands for those that have none."""
        if dimension in PERIOD_DIMENSIONS:
            first, last = parse_days(str(values[0])[:10], None)
            first, last = period_days(dimension, first) if dimension == "week" else (first, last)
            since, until = self.query.since or first, self.query.until or last
            days = replace(self.query, since=max(first, since), until=min(last, until))
            within = replace(self, query=days)
            return within._with(dimension, values) if dimension == "hour" else within
        return self._with(dimension, values)

    def _with(self, dimension: str, values: Iterable[object]) -> "Scope":
        # Values of one field widen each other, so the earlier ones must go.
        kept = [f for f in self.query.where if f.dimension != dimension or f.exclude]
        return self._where(*kept, Filter(dimension, _texts(values)))

    def without(self, dimension: str, values: Iterable[object]) -> "Scope":
        return self._where(*self.query.where, Filter(dimension, _texts(values), exclude=True))

    def _where(self, *filters: Filter) -> "Scope":
        return replace(self, query=replace(self.query, where=filters))

    def link(self) -> str:
        return self.link_instead(
            f"{field_name(condition.dimension)}{'!=' if condition.exclude else '='}{value}"
            for condition in self.query.where
            for value in condition.values
        )

    def link_instead(self, conditions: Iterable[str]) -> str:
        """To the calls of its days that meet these conditions, in place of its own."""
        query, where = self.query, (("where", condition) for condition in conditions)
        zone = None if str(query.zone) == str(self.home_zone) else query.zone
        days = [("since", query.since), ("until", query.until), ("tz", zone)]
        return address("/calls", [*days, ("end_ms", query.end_ms), *where])


def _texts(values: Iterable[object]) -> tuple[str, ...]:
    return tuple("" if value is None else str(value) for value in values)
