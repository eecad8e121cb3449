"""What a table holds, whatever its layout."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError
from tokenbook.providers.bills import NO_PROJECT, covers_project
from tokenbook.reconcile.currencies import USD
from tokenbook.reconcile.hints import BillHints, Days
from tokenbook.reconcile.tables.entries import Entry, span_ms

_MOST_NAMED = 5


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    holds: Literal["costs", "counts"]
    entries: list[Entry]
    # Of every row, those that are empty or left out too.
    days: Sequence[Days]
    currency: str = USD
    notes: list[str] = []


def listed(names: set[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, sorted(names)[:_MOST_NAMED])) + more


def spans_ms(days: Sequence[Days], account: Account) -> list[tuple[int, int]]:
    spans = {found: span_ms(found, account) for found in set(days)}
    return [spans[found] for found in days]


def covered(
    account: Account, hints: BillHints, *columns: Sequence[str | None]
) -> tuple[list[bool], list[str]]:
    """Which rows are the account's, by the columns that name their project; and notes."""
    own = {name.casefold() for name in account.settings.projects}
    taken = {name.casefold() for name in hints.other_projects}
    projects = [[name for name in names if name] for names in zip(*columns, strict=True)]
    if not (projects and (own or taken)):
        return [True] * len(projects), []
    if not any(projects):
        note = "The file names no projects, so all of it is counted as this account's."
        return [True] * len(projects), [note]
    # A project is claimed by its id or by its name.
    keeps = [
        (any if own else all)(covers_project(name.casefold(), own, taken) for name in names or [""])
        for names in projects
    ]
    others = {(n or [NO_PROJECT])[-1] for n, keep in zip(projects, keeps, strict=True) if not keep}
    if not any(keeps):
        raise InputError(
            f"No row is of this account's projects or workspaces: it has {listed(others)}. Add "
            f"its own to `projects` under [providers.{account.path_name}], spelled as in the file."
        )
    return keeps, [f"Rows of other projects were left out: {listed(others)}."] if others else []
