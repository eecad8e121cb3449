"""The columns of some blocks, each read from the cache once and then kept."""

from functools import cached_property
from itertools import compress

import numpy as np

from tokenbook.ledger.sqlite.column_cache import ColumnCache, Numbers
from tokenbook.ledger.sqlite.column_source import TIME
from tokenbook.ledger.sqlite.slots import Block
from tokenbook.ledger.sqlite.statement import period_label
from tokenbook.model.periods import SLOT_MS


class Frame:
    """Every array is in order of time. Use it inside `ColumnCache.holding`."""

    def __init__(self, cache: ColumnCache, blocks: list[Block]) -> None:
        self.cache, self._blocks = cache, blocks
        self._loaded: dict[str, Numbers] = {}
        self._zeros: dict[str, bool] = {}
        self._periods: dict[tuple[str, str], tuple[Numbers, dict[str, int]]] = {}

    def column(self, name: str) -> Numbers:
        if name not in self._loaded:
            self._loaded[name] = self.cache.column(name, self._blocks)[0]
        return self._loaded[name]

    def is_all_zeros(self, name: str) -> bool:
        if name not in self._zeros:
            self._zeros[name] = not np.count_nonzero(self.column(name))
        return self._zeros[name]

    @cached_property
    def times(self) -> Numbers:
        offsets, lengths = self.cache.column(TIME, self._blocks)
        times = np.repeat(np.array([block.start_ms for block in self._blocks], np.int64), lengths)
        times += offsets
        return times

    def periods(self, name: str, zone: str) -> tuple[Numbers, dict[str, int]]:
        """Each call's period as a code, and the codes by label. The cache knows of no zone."""
        if (name, zone) not in self._periods:
            edges = [ms for b in self._blocks for ms in range(b.start_ms, b.end_ms, SLOT_MS)]
            counts = np.diff(np.searchsorted(self.times, edges), append=len(self.times))
            busy = compress(edges, counts.tolist())
            labels = [period_label(name, ms // SLOT_MS, zone) for ms in busy]
            codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
            of_slots = np.array([codes[label] for label in labels], np.min_scalar_type(len(codes)))
            self._periods[name, zone] = np.repeat(of_slots, counts[counts > 0]), codes
        return self._periods[name, zone]
