"""What the use cases that change run-time state share: their context, their input and paging."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple

from tokenbook.keys.roles import OWNER, Principal
from tokenbook.ledger.changes.log import ChangeLog
from tokenbook.ledger.opening import open_store
from tokenbook.model.errors import InputError, suggest
from tokenbook.pricing.book import PriceBook
from tokenbook.services.context import (
    AppContext,
    SettingsCache,
    load_prices,
    open_with_prices,
    sync_changed_spend,
)

T = TypeVar("T")
Fields = Mapping[str, Any]
PAGE_ITEMS = 100


class AdminContext(AppContext, frozen=True, kw_only=True):
    """An open home folder, and the name under which its changes are logged."""

    actor: str

    @property
    def changes(self) -> ChangeLog:
        return self.store.changes


class Deletion(msgspec.Struct, frozen=True):
    """The object no longer exists. `deleted` is false if it did not exist before, either."""

    deleted: bool


@contextmanager
def open_admin(
    home: Path, actor: str = OWNER.name, current_prices: Callable[[], PriceBook] | None = None
) -> Iterator[AdminContext]:
    """Open a home folder with every change so far. Its journals are not read."""
    load = current_prices or (lambda: load_prices(home))
    prices = load()
    with open_store(home, prices.reprice, prices.settings.store_service) as store:
        if store.changes.refresh():
            prices = load()
        store.set_zone(str(prices.settings.zone))
        yield AdminContext(home, prices, store, actor=actor)


@contextmanager
def open_for(cache: SettingsCache, principal: Principal) -> Iterator[AdminContext]:
    """Open a server's home folder as a command would, with every call and every change so far."""
    with open_with_prices(cache.home, cache.refresh()) as opened:
        opened.store.changes.refresh()
        prices = cache.refresh()
        opened.store.price = prices.reprice
        context = AppContext(cache.home, prices, opened.store, principal)
        yield as_admin(context)
        sync_changed_spend(context)


def as_admin(context: AppContext) -> AdminContext:
    """Use a home folder that is open already, as the principal that it was opened for."""
    return AdminContext(*astuple(context), actor=context.principal.name)


def parse_fields(fields: Fields, shape: type[T]) -> T:
    """Convert a request's body to a struct, or raise an InputError that names the field."""
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `$")
    if unknown := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        fix = suggest(unknown[1], getattr(shape, "__struct_encode_fields__", ()))
        raise InputError(f"There is no field {unknown[1][:100]!r}. {fix}")
    field = location.strip(".`")
    raise InputError(f"{field}: " * bool(field) + problem.removesuffix(".") + ".")


def writable_fields(
    fields: Fields, field: str, name: str, read_only: Mapping[str, str]
) -> dict[str, Any]:
    """Drop what a GET adds to an object, so that its whole result can be sent back with a PUT.

    In any other body a read-only field is an error. `read_only` has the advice for each.
    """
    if fields.get(field, name) != name:
        raise InputError(f"`{field}` is not {name!r}. An object cannot be renamed: leave it out.")
    if not fields.keys() >= {field, *read_only}:
        for given in filter(read_only.__contains__, fields):
            raise read_only_error(given, read_only)
    return {key: value for key, value in fields.items() if key not in (field, *read_only)}


def read_only_error(field: str, advice: Mapping[str, str]) -> InputError:
    return InputError(f"`{field}` is read-only. {advice[field] or 'Leave it out.'}")


def one_page(items: Mapping[str, T], after: str, limit: int) -> tuple[list[T], str | None]:
    """Return the items whose names follow `after`, and the `after` of the next page."""
    names, next_after = split_page(sorted(name for name in items if name > after), limit, str)
    return [items[name] for name in names], next_after


def split_page(
    items: Sequence[T], limit: int, name: Callable[[T], str]
) -> tuple[list[T], str | None]:
    """Like `one_page`, for items that were read in order, with one more than `limit` if any."""
    return list(items[:limit]), name(items[limit - 1]) if len(items) > limit else None
