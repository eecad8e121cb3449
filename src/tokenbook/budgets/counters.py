"""The counters' interface.

For each allowance the counters keep what is spent and what is held. Every process that may send a
call shares them, through the home folder or through Valkey. They only compare and swap: the rules
by which a hold is granted are in `sharing`.

They also keep the terms of each allowance that has its own, as text that `terms` writes. So a
hold checks them in the same atomic step, and no worker has to load them.

A call has one hold in each unit that its limits count. In tokens and in requests, the amounts that
are named `nanos` are plain counts.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from tokenbook.config.sections import Budget
from tokenbook.model.periods import HOUR_MS
from tokenbook.model.units import USD, Unit

# Begins the key of a job's limit. `BudgetScope.key` makes the key of a budget's allowance.
JOB_PREFIX = "job "
# Stands for the period in the key of an allowance's own terms.
OWN = "own"
# The longest that an event loop waits for the counters, before it leaves the work to a thread.
INLINE_SECONDS = 0.005


class Claim(msgspec.Struct, frozen=True, gc=False):
    """An allowance that a call has to fit into."""

    key: str
    limit_nanos: int
    # When the allowance may be deleted. None means never.
    expires_ms: int | None
    # When its period ends.
    resets_ms: int | None = None
    # Where the allowance's own terms would be, and the text from which this claim was made.
    terms_key: str = ""
    terms: str = ""
    # Spend that those terms show, and that is not counted under `key`.
    base_nanos: int = 0
    unit: Unit = USD
    # The budget's limit, which applies if the terms have none.
    default_nanos: int = 0


class TermsChanged(Exception):
    """A claim was made from other terms than the counters have. Nothing was changed."""

    def __init__(self, key: str, terms: str) -> None:
        self.key, self.terms = key, terms


class Hold(msgspec.Struct, frozen=True, gc=False):
    """The amount set aside for a call in flight, which is the most that it is likely to cost."""

    nanos: int
    # The part that the request itself bounds. The rest is an estimate.
    bounded_nanos: int


class Condition(msgspec.Struct, frozen=True, gc=False):
    """What must be true of one allowance for a hold to be taken on it."""

    claim: Claim
    # The most that may be spent, and held by other calls, together. None accepts any amount.
    max_used_nanos: int | None = None
    # The notes that the allowance must have, and those that replace them. None skips either.
    notes: str | None = None
    new_notes: str | None = None

    def on(self, claim: Claim) -> "Condition":
        """The condition that leaves as much room on another claim."""
        most = self.max_used_nanos
        most = None if most is None else most + claim.limit_nanos - self.claim.limit_nanos
        return Condition(claim, most, self.notes, self.new_notes)


class Figures(msgspec.Struct, frozen=True, gc=False):
    """An allowance as one call found it. The call's own hold is left out."""

    claim: Claim
    spent_nanos: int
    held_nanos: int
    # A JSON object, or empty. The keys of its member `streams` are call ids.
    notes: str = ""
    # What each of those calls holds now. One that has ended is left out.
    stream_holds: Mapping[str, int] = {}

    @property
    def remaining_nanos(self) -> int:
        return self.claim.limit_nanos - self.spent_nanos

    @property
    def free_nanos(self) -> int:
        return self.remaining_nanos - self.held_nanos


class HoldChange(msgspec.Struct, frozen=True, gc=False):
    """Takes or resizes one call's hold on all of its allowances, or on none."""

    call_id: str
    # With 0, only the notes change.
    nanos: int
    conditions: Sequence[Condition]
    # The time of a new call, which keeps any amount that it already holds. None resizes the hold
    # of a call in flight, and does nothing if the call has ended.
    time_ms: int | None = None
    # The amounts in the other units, where `nanos` is that in dollars.
    counts: Mapping[Unit, int] = {}
    # Makes a claim again from newer terms. With it, the counters may apply the conditions to those
    # terms instead of raising TermsChanged, which saves a round trip.
    renew: Callable[[Claim, str], Claim] | None = None

    def hold_on(self, claim: Claim) -> tuple[str, int]:
        """The id and the amount of the call's hold in the claim's unit."""
        if claim.unit == USD:
            return self.call_id, self.nanos
        return hold_id(self.call_id, claim.unit), self.counts.get(claim.unit, 0)

    @classmethod
    def of(
        cls,
        call_id: str,
        amounts: Mapping[Unit, int],
        conditions: Sequence[Condition],
        time_ms: int | None = None,
        renew: Callable[[Claim, str], Claim] | None = None,
    ) -> "HoldChange":
        return cls(call_id, amounts.get(USD, 0), conditions, time_ms, amounts, renew)


def hold_id(call_id: str, unit: Unit) -> str:
    """Apart from `hold`, the counters' methods take and return these in place of call ids."""
    return call_id if unit == USD else f"{call_id}#{unit}"


def call_of(hold: str) -> str:
    return hold.partition("#")[0]


def allowance_value(key: str) -> str:
    """The `per` value in an allowance's key."""
    return "" if key.startswith(JOB_PREFIX) else key.split(" ", 2)[2]


def own_key_of(key: str) -> str:
    """The key of the own terms of the allowance that has this key in some period."""
    return f"{key.partition(' ')[0]} {OWN} {allowance_value(key)}"


class SyncState(msgspec.Struct, frozen=True):
    """What the counters have taken from the ledger so far. They store it as JSON."""

    cursor: str | None = msgspec.field(default=None, name="mark")
    zone: str | None = None
    scope_ids: frozenset[str] = frozenset()
    time_ms: int = 0
    # Identifies the ledger. None if the ledger and the counters are files in one home folder.
    ledger: str | None = None
    # Allowances expire by this time, which follows `time_ms` but is slow to follow a jump ahead.
    steady_ms: int = 0
    # The cursor in the change log, and the scopes in which some own terms have a balance.
    changes: str | None = None
    balance_scope_ids: frozenset[str] = frozenset()

    def steady_time_at(self, time_ms: int) -> int:
        """It gains at most an hour in one step, and catches up at twice the clock's pace."""
        steady_ms, passed_ms = self.steady_ms or self.time_ms or time_ms, time_ms - self.time_ms
        return min(steady_ms + min(2 * max(passed_ms, 0), HOUR_MS), time_ms)


class SyncUpdate(NamedTuple):
    """Adds the ledger's new spend to the counters, and removes the holds that it replaces."""

    before: SyncState
    after: SyncState
    # The spend of these scopes is a change. Every other scope starts again from zero.
    kept_scope_ids: frozenset[str]
    # The amount and the expiry time of each allowance, by its key.
    spend: Mapping[str, tuple[int, int | None]]
    ended_calls: Collection[str]
    # New own terms, by their key. '' deletes them.
    terms: Mapping[str, str] = {}
    # The scopes for which those are all the terms.
    replaced_scope_ids: Collection[str] = ()
    # The own keys to which the holds on the same allowance's other keys are added.
    moved_keys: Collection[str] = ()


class Counters(Protocol):
    """Safe to use from any thread. A method raises LedgerError if they cannot be reached."""

    @property
    def exist(self) -> bool: ...

    def close(self) -> None: ...

    def hold(
        self,
        change: HoldChange,
        may_block: bool = True,
        on_grant: Callable[[], None] | None = None,
        before: list[Figures] | None = None,
    ) -> list[Figures] | None:
        """Make the change if all its conditions are true, or else return each claim's figures.

        Raises TermsChanged if a claim is out of date, unless it is renewed.
        `on_grant` writes the call's start record. If it raises, the hold is not kept.
        If the change is made, what each claim had spent and held until then is added to `before`.
        Unless it `may_block`, this raises WouldBlock after `INLINE_SECONDS`, and may be repeated.
        """

    def settle(self, costs: Mapping[str, int]) -> None:
        """Count each finished call, by its id, at this cost until the ledger has it.

        This never waits for long. If the counters are busy, they take the costs a little later.
        """

    def unconfirmed_holds(self) -> Collection[str]:
        """The calls whose process may have died between taking the hold and `on_grant`."""

    def write_off(self, call_ids: Collection[str]) -> None:
        """Count what is still held for these calls as spent, until they are settled."""

    def hold_times(self) -> dict[str, int]:
        """When each hold was taken, by call id."""

    def held_amounts(self, excluding: Collection[str]) -> dict[str, int]:
        """The sum of the holds on each allowance, without the holds of these calls."""

    def own_terms(self, keys: Collection[str]) -> dict[str, str]:
        """The terms that are stored under any of these keys."""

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
