"""A call's claim on an allowance, and the rule by which it is granted."""

from typing import Literal

import msgspec

JOB_PREFIX = "job "


class Claim(msgspec.Struct, frozen=True, gc=False):
    key: str
    limit_nanos: int
    # When the allowance may be forgotten; None for never.
    expires_ms: int | None


class Hold(msgspec.Struct, frozen=True, gc=False):
    # What is set aside: the call's likely greatest cost.
    nanos: int
    # The part of it that the request itself bounds. The rest is a guess.
    bounded_nanos: int


class Shortfall(msgspec.Struct, frozen=True, gc=False):
    reason: Literal["exceeded", "busy"]
    claim: Claim
    spent_nanos: int
    held_nanos: int


def find_shortfall(claim: Claim, hold: Hold, spent: int, held: int) -> Shortfall | None:
    if spent + max(hold.bounded_nanos, 1) > claim.limit_nanos:
        return Shortfall("exceeded", claim, spent, held)
    # A guess that does not fit goes alone, or the last of an allowance could never be used.
    if held and spent + held + hold.nanos > claim.limit_nanos:
        return Shortfall("busy", claim, spent, held)
    return None


class SyncState(msgspec.Struct, frozen=True):
    """How far the counters have followed the ledger."""

    mark: str | None = None
    zone: str | None = None
    scope_ids: frozenset[str] = frozenset()
    time_ms: int = 0
    # Which ledger, if it is not simply the one in their own home folder.
    ledger: str | None = None


def allowance_value(key: str) -> str:
    """The `per` value in an allowance's key."""
    return "" if key.startswith(JOB_PREFIX) else key.split(" ", 2)[2]
