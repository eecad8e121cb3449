"""What this process holds of a home folder: its prices, its routes and a journal of its own."""

import atexit
import os
import weakref
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from tokenbook.config.settings import Settings
from tokenbook.metering.limits import LazyLimits, Limits
from tokenbook.metering.own_proxies import is_own_proxy
from tokenbook.metering.prompts import prompt_storage
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.call import Call
from tokenbook.model.errors import SettingsError, TokenbookError
from tokenbook.pricing.current import CurrentPrices
from tokenbook.sdk import instrument, tag_scope
from tokenbook.sdk.buffered_journal import BufferedJournal
from tokenbook.sdk.diagnostics import warn_once
from tokenbook.sdk.routing import Origin, Route, Router
from tokenbook.sdk.scope_cost import ScopeCost

if TYPE_CHECKING:
    from tokenbook.remote.server import RemoteServer

SOURCE = "track"
LOOK_AGAIN_SECONDS = 1
UNREAD_SETTINGS = "the settings could not be read, so list prices were used; run reprice"


class Unfinished(Protocol):
    def abandon(self) -> None: ...


class ProcessJournal(Protocol):
    writer: str

    def append(self, record: Call) -> None: ...

    def flush(self) -> bool: ...

    def disown(self) -> None: ...


class TrackerState:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.prices = CurrentPrices(home)
        self.start_afresh()
        self.router = Router(Settings())
        self.has_settings = False
        self.fresh_until = float("-inf")

    def start_afresh(self) -> None:
        """Makes the parts that a forked child cannot share: another thread may hold their locks."""
        self.journal: ProcessJournal = BufferedJournal(self.home)
        self.limits: Limits = LazyLimits(self.prices)

    def close(self) -> None:
        self.journal.flush()

    @property
    def price_doubt(self) -> str | None:
        return None if self.has_settings else UNREAD_SETTINGS

    def may_wait_for_hold(self, tags: Tags) -> bool:
        """Whether a call's start may take a round trip to another machine."""
        return False

    def is_own_proxy(self, origin: Origin, route: Route) -> bool:
        return route.proxy is not None and is_own_proxy(self.home, *route.proxy)

    def as_booked(self, record: Call) -> Call:
        return record

    def refresh(self) -> None:
        before = self.prices.book
        try:
            if self.prices.refresh() is not before or not self.has_settings:
                self.router = Router(self.prices.book.settings)
            self.has_settings = True
            prompt_storage(self.home).tidy(self.prices.book.settings.bodies)
        except SettingsError as error:
            warn_once(str(error))
            if not self.has_settings and self.prices.fall_back():
                self.router, self.has_settings = Router(self.prices.book.settings), True
        # Last, so that no other thread goes on without them.
        self.fresh_until = monotonic() + LOOK_AGAIN_SECONDS

    def find(self, call_ids: list[str]) -> dict[str, list[Call]]:
        from tokenbook.ledger.opening import open_ledger  # Most programs never need SQLite.

        settings = self.prices.book.settings
        try:
            with open_ledger(
                self.home, settings.zone, self.prices.reprice, service=settings.store_service
            ) as store:
                return {call_id: store.find(call_id) for call_id in call_ids}
        except TokenbookError as error:
            warn_once(str(error))
            return {}


class CallSink:
    """Takes one call's records to the journal, and to the blocks that it was made in."""

    is_behind = False
    listeners: tuple[ScopeCost, ...] = ()

    def __init__(self, books: TrackerState) -> None:
        self._books = books
        # The one of this moment: in a forked child it is disowned, and the call with it.
        self._journal = books.journal
        self.writer = books.journal.writer
        tags = instrument.tracking.tags if instrument.tracking else UNTAGGED
        for block in tag_scope.active_scopes():
            tags = block.tags if tags is UNTAGGED else block.tags.over(tags)
            if spent := block.spent and block.spent():
                self.listeners += (spent,)
        self.tags: Tags = tags

    def door(self) -> CallRecorder:
        return CallRecorder(SOURCE, self, self._books.prices, self._books.limits, self.tags)

    def may_wait_for_hold(self) -> bool:
        return self._books.may_wait_for_hold(self.tags)

    def append(self, record: Call) -> None:
        books = self._books
        if record.charges and record.cost_status == "priced" and (doubt := books.price_doubt):
            record = replace(record, cost_status="estimated", cost_note=doubt)
        self._journal.append(record)
        for spent in self.listeners:
            spent.note(books.as_booked(record), books)

    append_or_keep = append

    def follow(self, call_id: str) -> None:
        """The call is a row of the proxy's, which alone has seen the provider's own usage."""
        for spent in self.listeners:
            spent.follow(call_id, self._books)


_books: "dict[Path | RemoteServer, TrackerState]" = {}
unfinished: weakref.WeakSet[Unfinished] = weakref.WeakSet()


def tracker_state(home: Path) -> TrackerState:
    if server := instrument.server_in_use():
        return _books.get(server) or _team_books(home, server)
    books = _books.get(home) or _books.setdefault(home, TrackerState(home))
    if monotonic() > books.fresh_until:
        books.refresh()
    return books


def _team_books(home: Path, server: "RemoteServer") -> TrackerState:
    from tokenbook.sdk.remote_state import RemoteTrackerState

    made = RemoteTrackerState(home, server)
    if _books.setdefault(server, made) is made:
        made.connect()
    return _books[server]


def flush_journals() -> bool:
    return all([books.journal.flush() for books in list(_books.values())])  # noqa: C419


def _start_afresh_in_child() -> None:
    for books in _books.values():
        books.journal.disown()
        books.start_afresh()


@atexit.register
def _end_open_calls() -> None:
    """Keeps what open streams have shown. Without this they are `missing`, as after a crash."""
    for call in list(unfinished):
        call.abandon()
    for books in list(_books.values()):
        books.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_in_child)
