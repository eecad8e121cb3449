"""What a table holds, whatever its layout."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from tokenbook.core.errors import InputError
from tokenbook.core.settings import Account
from tokenbook.reconcile.currencies import USD
from tokenbook.reconcile.entries import Entry
from tokenbook.reconcile.hints import Days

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


def covered(account: Account, *columns: Sequence[str | None]) -> tuple[list[bool], list[str]]:
    """Which rows are the account's, by any of the columns that name their project; and notes."""
    wanted = {name.casefold() for name in account.settings.projects}
    projects = [[name for name in names if name] for names in zip(*columns, strict=True)]
    if not (wanted and projects):
        return [True] * len(projects), []
    setting = f"`projects` under [providers.{account.path_name}]"
    if not any(projects):
        note = f"The file names no projects, so all of it is counted in spite of {setting}."
        return [True] * len(projects), [note]
    keeps = [any(name.casefold() in wanted for name in names) for names in projects]
    others = {(n or ["(none)"])[0] for n, keep in zip(projects, keeps, strict=True) if not keep}
    if not any(keeps):
        raise InputError(
            f"No row is of this account's projects or workspaces: it has {listed(others)}. "
            f"Add the account's own to {setting}, spelled as in the file."
        )
    return keeps, [f"Rows of other projects were left out: {listed(others)}."] if others else []
