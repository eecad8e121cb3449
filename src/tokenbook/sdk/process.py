"""The tracker's process-wide state, each call's record sink, and fork and exit handling."""

import atexit
import os
import sys
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from tokenbook.config.home import default_home
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.request_tags import has_helicone_headers, with_request_tags
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.metering.waiting import counter_threads
from tokenbook.model.call import STARTED, Call
from tokenbook.sdk import instrument, tag_scope
from tokenbook.sdk.automatic_tags import with_automatic_tags
from tokenbook.sdk.budget_watch import process_watch
from tokenbook.sdk.scope_cost import Spent
from tokenbook.sdk.state import TrackerState

if TYPE_CHECKING:
    from tokenbook.remote.server import RemoteServer

SOURCE = "track"


class OpenCall(Protocol):
    """A stream or WebSocket that must be ended if it is still open when the process exits."""

    def abandon(self) -> None: ...


def is_in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and asyncio._get_running_loop())


class CallSink:
    """Passes one call's records to the journal, and to the `tags` blocks around the call."""

    is_behind = False
    scope_costs: tuple[Spent, ...] = ()
    # On an event loop, a held call's result is not sent to the server at once. The hook sees
    # `has_unsent_result` and awaits `send_result`.
    may_block_event_loop = has_unsent_result = False

    def __init__(
        self,
        state: TrackerState,
        own_tags: Tags = UNTAGGED,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`own_tags` are those of this one call, which override the blocks'.

        The tags in its request's `headers` are the user's too, so they override automatic ones.
        """
        self._state = state
        # Keep this journal. After a fork it is disowned, so the child does not record the call.
        journal = self._journal = state.journal
        self.writer = journal.writer
        tags = UNTAGGED
        if tracking := instrument.tracking:
            tags, self.scope_costs = tracking.tags, tracking.period.spent.collectors
        for scope in tag_scope.active_scopes():
            tags = scope.tags if tags is UNTAGGED else scope.tags.over(tags)
            if cost := scope.cost and scope.cost():
                self.scope_costs += (cost,)
        tags = tags if own_tags is UNTAGGED else own_tags.over(tags)
        if headers and has_helicone_headers(headers):
            tags = with_request_tags(tags, headers, None)
        self.tags = with_automatic_tags(tags)

    def recorder(self) -> CallRecorder:
        return CallRecorder(SOURCE, self, self._state.prices, self._state.limits, self.tags)

    def append(self, record: Call) -> None:
        state = self._state
        if record.charges and record.cost_status == "priced" and (reason := state.estimate_reason):
            record = replace(record, cost_status="estimated", cost_note=reason)
        self._journal.append(record)
        if record.usage_status == "final" and not record.response_id and record.source == SOURCE:
            calls_without_id.append(record)
        stored = state.as_stored(record) if state.is_remote and self.scope_costs else record
        for cost in self.scope_costs:
            cost.add_record(stored, state)
        if record.revision == STARTED:
            return
        if state.needs_budget_checks:
            process_watch.note_result(state.home)
        elif state.is_remote and record.has_hold:
            # The server must settle the hold before the caller has its response, because the
            # caller's next call may come from another process.
            if self.may_block_event_loop or not is_in_event_loop():
                state.send_results()
            else:
                self.has_unsent_result = True
                state.send_results(may_block=False)  # The program may never await the response.

    append_or_keep = append

    async def send_result(self) -> None:
        self.has_unsent_result = False
        with suppress(RuntimeError):  # The program is exiting.
            sending = counter_threads().submit(self._state.send_results)
            await sys.modules["asyncio"].wrap_future(sending)

    def add_proxied_call(self, call_id: str) -> None:
        """Count a call that the proxy records, since only the proxy sees its original usage."""
        for cost in self.scope_costs:
            cost.add_proxied_call(call_id, self._state)


_states: "dict[Path | RemoteServer, TrackerState]" = {}
# The latest tracked calls whose response had no id, until `record` is given that response.
calls_without_id: deque[Call] = deque(maxlen=1024)
open_calls: weakref.WeakSet[OpenCall] = weakref.WeakSet()


def tracker_state(home: Path) -> TrackerState:
    """Return the current state for the shared server, if one is in use, or else for `home`."""
    tracking = instrument.tracking
    is_tracked = tracking and tracking.home is home
    if not (tracking and is_tracked and (state := tracking.state)):
        if server := tracking.server if tracking else instrument.tracked_server():
            return _states.get(server) or _remote_state(home, server)
        state = _states.get(home) or _states.setdefault(home, TrackerState(home))
        if tracking and is_tracked:
            tracking.state = state
    if monotonic() > state.fresh_until:
        state.refresh()
    return state


@cache
def untracked_state() -> TrackerState:
    """The state of a program that only passes tags on. It reads no settings and writes nothing."""
    return TrackerState(default_home())


def _remote_state(home: Path, server: "RemoteServer") -> TrackerState:
    from tokenbook.sdk.remote_state import RemoteTrackerState

    created = RemoteTrackerState(home, server)
    if _states.setdefault(server, created) is created:
        created.connect()
    return _states[server]


def send_leftovers(home: Path, server: "RemoteServer") -> None:
    if server not in _states:
        _remote_state(home, server).journal.flush()


def flush_journals() -> bool:
    return all([state.journal.flush() for state in list(_states.values())])  # noqa: C419


def _reset_in_child() -> None:
    if period := instrument.tracking_period():
        period.spent.reset()
    for state in _states.values():
        state.journal.disown()
        state.reset_process_resources()


@atexit.register
def _end_open_calls() -> None:
    """Record the usage that open streams have shown, or they would end up as `missing`."""
    for call in list(open_calls):
        call.abandon()
    for state in list(_states.values()):
        state.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
