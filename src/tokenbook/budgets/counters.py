"""What counts against each allowance, shared by every process that may send a call under it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from tokenbook.budgets.claims import Claim, Hold, Shortfall, SyncState
from tokenbook.budgets.file_counters import FileCounters
from tokenbook.config.sections import Budget
from tokenbook.config.settings import Settings


class Counters(Protocol):
    """Any thread may use them. A method raises LedgerError if they cannot be reached."""

    @property
    def exist(self) -> bool: ...

    def close(self) -> None: ...

    def hold(
        self, call_id: str, time_ms: int, claims: Sequence[Claim], hold: Hold, anyway: bool
    ) -> Shortfall | None:
        """Grant every claim or, unless `anyway`, none. Being out of money is told before all."""

    def settle(self, call_id: str, nanos: int) -> None:
        """The call has ended, and counts as this much until the ledger has it."""

    def write_off(self, call_ids: Collection[str]) -> None:
        """What is still held for these calls counts as spent, until they are settled."""

    def calls(self) -> dict[str, int]:
        """The id of each call that has a hold, and when that was taken."""

    def held(self, but: Collection[str]) -> dict[str, int]:
        """What the holds count for in each allowance, but for those of these calls."""

    def sync_state(self) -> SyncState: ...

    def register_budgets(self, budgets: Sequence[Budget]) -> Sequence[Budget]:
        """Ask for these to be counted for a while. Returns all that are asked for."""

    def report_backlog(self, home: str, has_stored_all: bool) -> bool:
        """For counters that have lost their holds. Whether all who answered have stored all."""

    def acquire_lease(self) -> bool:
        """Take or keep the turn to follow the ledger, unless another has it."""

    def release_lease(self) -> None: ...

    def apply_sync(
        self,
        before: SyncState,
        after: SyncState,
        kept_scope_ids: Collection[str],
        spend: Mapping[str, tuple[int, int | None]],
        ended: Collection[str],
    ) -> bool:
        """Add the ledger's new spend, and take away the holds that it replaces.

        `spend` has an amount and an expiry for each key. A scope that is not kept starts from zero.
        False if someone else has followed since `before`.
        """

    def purge(self, is_unwanted: Callable[[str], bool]) -> None:
        """Forget the allowances whose `per` value is unwanted, and have all counted again."""


def open_counters(home: Path, settings: Settings, is_tended: bool = False) -> Counters:
    """If `is_tended`, holds never wait for a connection: `progress` makes it, in another thread."""
    if not (service := settings.counters_service):
        return FileCounters(home)
    service.require_client()
    from tokenbook.budgets.valkey.counters import ValkeyCounters

    return ValkeyCounters(service, is_tended)
