"""Keeps what each call of a finished span saves, so that a new filter needs no new analysis."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenbook.config.home import make_private_folder, write_private_file
from tokenbook.reports.savings.analysis import CallParts, SavingSum
from tokenbook.reports.savings.schedules import CallRun

_MAX_FILES = 150
# A start and an end, which is excluded.
Span = tuple[int, int]


class SpanSums(msgspec.Struct, array_like=True):
    """What the rules save on the matching calls of a span, and the runs of all its calls."""

    savings: list[SavingSum]
    runs: list[CallRun]


class _SavedSpan(msgspec.Struct, array_like=True):
    fingerprint: str
    sums: SpanSums
    calls: int
    # The arrays of CallParts.
    places: memoryview
    indexes: memoryview
    nanos: memoryview


class CallSavings:
    """A folder with a file for each span. A failure is ignored, since it only costs time."""

    def __init__(self, folder: Path, scope: str) -> None:
        self._folder, self._scope = folder, scope

    def _path(self, span: Span) -> Path:
        return self._folder / f"{self._scope}-{span[0]}-{span[1]}.calls"

    def save(
        self, span: Span, fingerprint: str, sums: SpanSums, calls: int, parts: CallParts
    ) -> None:
        saved = _SavedSpan(fingerprint, sums, calls, *(memoryview(a).cast("B") for a in parts))
        with suppress(OSError, ValueError):
            make_private_folder(self._folder)
            for file in self._folder.glob(f"{self._scope}-*.calls"):  # A day replaces its hours.
                _, start_ms, end_ms = file.stem.split("-", 2)
                if span[0] <= int(start_ms) and int(end_ms) <= span[1]:
                    file.unlink()
            write_private_file(self._path(span), msgspec.msgpack.encode(saved))
            delete_oldest(self._folder, "*.calls", _MAX_FILES)

    def sums(self, span: Span, fingerprint: str, matches: Callable[[], bytes]) -> SpanSums | None:
        """Sum the span's matching calls, if it is saved. `matches` has a 0 or a 1 for each call."""
        try:
            saved = msgspec.msgpack.decode(self._path(span).read_bytes(), type=_SavedSpan)
        except (OSError, msgspec.DecodeError):
            return None
        if saved.fingerprint != fingerprint or len(mask := matches()) != saved.calls:
            return None
        import numpy as np  # It is slow to import.

        wanted = np.flatnonzero(np.frombuffer(mask, bool).take(np.frombuffer(saved.places, "I")))
        indexes = np.frombuffer(saved.indexes, "I").take(wanted)
        nanos = np.zeros(len(saved.sums.savings), np.int64)
        np.add.at(nanos, indexes, np.frombuffer(saved.nanos, "q").take(wanted))
        calls = np.bincount(indexes)
        savings = [  # In the order in which an analysis of these calls would find them.
            replace(saved.sums.savings[index], calls=int(calls[index]), nanos=int(nanos[index]))
            for index in dict.fromkeys(indexes.tolist())
        ]
        return SpanSums(savings, saved.sums.runs)


def delete_oldest(folder: Path, pattern: str, kept: int) -> None:
    for old in sorted(folder.glob(pattern), key=lambda file: file.stat().st_mtime)[:-kept]:
        old.unlink()
