"""The counters' interface, and the rule by which a hold is granted.

For each allowance the counters keep what is spent and what is held. Every process that may send a
call shares them, through a SQLite file or through Valkey.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import msgspec

from tokenbook.config.sections import Budget

# Begins the key of a job's limit. `BudgetScope.key` makes the key of a budget's allowance.
JOB_PREFIX = "job "


class Claim(msgspec.Struct, frozen=True, gc=False):
    """An allowance that a call has to fit into."""

    key: str
    limit_nanos: int
    # When the allowance may be deleted. None means never.
    expires_ms: int | None


class Hold(msgspec.Struct, frozen=True, gc=False):
    """The amount set aside for a call in flight, which is the most that it is likely to cost."""

    nanos: int
    # The part that the request itself bounds. The rest is an estimate.
    bounded_nanos: int


class Shortfall(msgspec.Struct, frozen=True, gc=False):
    """Why a hold was not granted: the allowance is spent, or is held by calls in flight."""

    reason: Literal["exceeded", "busy"]
    claim: Claim
    spent_nanos: int
    held_nanos: int


def find_shortfall(hold: Hold, figures: Iterable[tuple[Claim, int, int]]) -> Shortfall | None:
    """`figures` has each claim with what is spent and held. "exceeded" outranks "busy"."""
    busy = None
    for claim, spent, held in figures:
        if spent + max(hold.bounded_nanos, 1) > claim.limit_nanos:
            return Shortfall("exceeded", claim, spent, held)
        # If a call's estimate exceeds the remaining budget, admit it only while no other call
        # holds funds. Otherwise the end of an allowance could never be used.
        if held and spent + held + hold.nanos > claim.limit_nanos:
            busy = busy or Shortfall("busy", claim, spent, held)
    return busy


def allowance_value(key: str) -> str:
    """The `per` value in an allowance's key."""
    return "" if key.startswith(JOB_PREFIX) else key.split(" ", 2)[2]


class SyncState(msgspec.Struct, frozen=True):
    """What the counters have taken from the ledger so far. They store it as JSON."""

    cursor: str | None = msgspec.field(default=None, name="mark")
    zone: str | None = None
    scope_ids: frozenset[str] = frozenset()
    time_ms: int = 0
    # Identifies the ledger. None if the ledger and the counters are files in one home folder.
    ledger: str | None = None


class SyncUpdate(NamedTuple):
    """Adds the ledger's new spend to the counters, and removes the holds that it replaces."""

    before: SyncState
    after: SyncState
    # The spend of these scopes is a change. Every other scope starts again from zero.
    kept_scope_ids: frozenset[str]
    # The amount and the expiry time of each allowance, by its key.
    spend: Mapping[str, tuple[int, int | None]]
    ended_calls: Collection[str]


class Counters(Protocol):
    """Safe to use from any thread. A method raises LedgerError if they cannot be reached."""

    @property
    def exist(self) -> bool: ...

    def close(self) -> None: ...

    def hold(
        self, call_id: str, time_ms: int, claims: Sequence[Claim], hold: Hold, force: bool
    ) -> Shortfall | None:
        """Grant all claims, or else none unless `force`, by the rule in `find_shortfall`."""

    def settle(self, costs: Mapping[str, int]) -> None:
        """Count each finished call, by its id, at this cost until the ledger has it."""

    def write_off(self, call_ids: Collection[str]) -> None:
        """Count what is still held for these calls as spent, until they are settled."""

    def hold_times(self) -> dict[str, int]:
        """When each hold was taken, by call id."""

    def held_amounts(self, excluding: Collection[str]) -> dict[str, int]:
        """The sum of the holds on each allowance, without the holds of these calls."""

    def sync_state(self) -> SyncState: ...

    def register_budgets(self, budgets: Sequence[Budget]) -> Sequence[Budget]:
        """Ask for these budgets to be synced for a while. Returns those of all processes."""

    def report_backlog(self, home: str, has_stored_all: bool) -> bool:
        """Say whether a home folder's journals are stored. True if all who reported are done."""

    def acquire_lease(self) -> bool:
        """Take or renew the lease on syncing, unless another process has it."""

    def release_lease(self) -> None: ...

    def apply_sync(self, update: SyncUpdate) -> bool:
        """Compare-and-swap on the cursor: False if another process has synced meanwhile."""

    def purge(self, is_unwanted: Callable[[str], bool]) -> None:
        """Delete the allowances whose `per` value is unwanted, and force a full recount."""
