"""What `tokenbook.report` and `tokenbook.savings` share: their arguments, and their mapping."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, tzinfo
from typing import Any

from tokenbook.ledger.query import Query
from tokenbook.model.errors import InputError
from tokenbook.model.periods import load_zone
from tokenbook.reports.queries import parse_query
from tokenbook.sdk.instrument import home_in_use
from tokenbook.sdk.program_tags import as_tag_text
from tokenbook.services.context import AppContext, open_context

Day = str | date | None
Where = Mapping[str, object] | str | Iterable[str]


class Answer(Mapping[str, Any]):
    _items: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


@contextmanager
def open_query(
    by: Iterable[str], since: Day, until: Day, where: Where, tz: str | tzinfo | None
) -> Iterator[tuple[AppContext, Query]]:
    """The books have this process's latest calls too."""
    if process := sys.modules.get("tokenbook.sdk.process"):
        process.flush_journals()
    with open_context(home_in_use()) as books:
        zone = load_zone(str(tz) if tz else books.prices.settings.timezone)
        yield books, parse_query(zone, by, _conditions(where), _day(since), _day(until))


def _day(given: Day) -> str | None:
    if isinstance(given, datetime):
        raise InputError("A report covers whole days. Pass a date, as datetime.date() gives.")
    return None if given is None else str(given)


def _conditions(where: Where) -> Iterable[str]:
    if not isinstance(where, Mapping):
        return [where] if isinstance(where, str) else where
    conditions = []
    for name, given in where.items():
        values = given if isinstance(given, (list, tuple, set, frozenset)) else [given]
        if not values:
            raise InputError(f"where[{name!r}] lists no value.")
        conditions += [f"{name}={as_tag_text(name, value) or ''}" for value in values]
    return conditions
