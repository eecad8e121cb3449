"""Sums of what each lever saves, by provider, model and feature."""

from enum import IntEnum

import msgspec

from tokenbook.reports.savings.spend import Spend

# Sums that are kept beside those of the levers.
CACHE_READS, CACHE_FEES, NOT_REPRICED = "cache_reads", "cache_fees", "not_repriced"
# The fields that a cell keeps, and so can be filtered by afterwards.
CELL_FIELDS = ("provider", "model", "feature")


class Case(IntEnum):
    """Whether a sum holds always, only if its feature's prefixes are cached, or only if not."""

    ALWAYS = 0
    CACHED = 1
    UNCACHED = 2


class Cell(msgspec.Struct, frozen=True, array_like=True, gc=False):
    provider: str
    model: str | None
    feature: str | None
    case: Case
    lever: str
    detail: str | None
    calls: int
    nanos: int


class Tally:
    def __init__(self) -> None:
        self._sums: dict[tuple[str, str | None, str | None, Case, str, str | None], list[int]] = {}

    def add(self, call: Spend, case: Case, lever: str, detail: str | None, nanos: int) -> None:
        key = call.provider, call.model, call.feature, case, lever, detail
        sums = self._sums.get(key) or self._sums.setdefault(key, [0, 0])
        sums[0] += 1
        sums[1] += nanos

    def cells(self) -> list[Cell]:
        return [Cell(*key, calls, nanos) for key, (calls, nanos) in self._sums.items()]
