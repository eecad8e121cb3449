"""Remembers how much of a file has been imported, so that the next import can skip that part.

Bookmarks are stored in the ledger as JSON, so their field names are fixed.
"""

import zlib
from pathlib import Path

import msgspec

from tokenbook.importers.agents.log import has_counts
from tokenbook.importers.lines import AgentLogState
from tokenbook.importers.options import ImportOptions

MAX_LISTED_REJECTIONS = 100
# Raise this when the agents' readers learn something, so that their logs are read again.
READERS_VERSION = 1


class Bookmark(msgspec.Struct, omit_defaults=True):
    """The position reached in one file, and a summary of what was read up to there."""

    options: ImportOptions
    logs: AgentLogState
    # The `file_version` from before the file was read, if it was read to the end.
    version: list[int] | None = None
    # The size and CRC-32 of the text read so far, after any decompression.
    size: int = 0
    checksum: int = 0
    lines: int = 0
    calls: int = 0
    free: int = 0
    rejected: int = 0
    # The messages for rejected lines, without the file's name.
    rejections: list[str] = []
    has_agent_calls: bool = False
    # Whether any line before the first call had token counts.
    has_counts: bool = False
    # The imports that read calls from it. If one of them is undone, the file is read again.
    imports: list[str] = []

    # The `READERS_VERSION` that read it.
    readers: int = 0

    def move_past(self, text: memoryview, lines: int) -> None:
        self.size += len(text)
        self.checksum = zlib.crc32(text, self.checksum)
        self.lines += lines

    def note_line_without_calls(self, line: bytes) -> None:
        if not (self.calls or self.has_counts):
            self.has_counts = has_counts(line)

    def reject(self, number: int, cause: object) -> str | None:
        """Count a rejected line, and return its message unless too many have been listed."""
        self.rejected += 1
        if self.rejected <= MAX_LISTED_REJECTIONS:
            self.rejections.append(f", line {number}: {cause}")
        elif self.rejected == MAX_LISTED_REJECTIONS + 1:
            self.rejections.append(f": from line {number} on, rejected lines are only counted")
        else:
            return None
        return self.rejections[-1]


_BOOKMARK = msgspec.json.Decoder(Bookmark)


def new_bookmark(options: ImportOptions, real_path: str) -> Bookmark:
    bookmark = Bookmark(options, AgentLogState(), readers=READERS_VERSION)
    bookmark.logs.note_path(real_path)
    return bookmark


def decode_bookmark(stored: bytes | None) -> Bookmark | None:
    try:
        return _BOOKMARK.decode(stored) if stored else None
    except msgspec.ValidationError:  # Written by another version. Reading the file again is safe.
        return None


def usable_bookmark(
    bookmark: Bookmark | None, options: ImportOptions, import_ids: set[str]
) -> Bookmark | None:
    if not (bookmark and bookmark.size and bookmark.options == options):
        return None
    if bookmark.readers != READERS_VERSION and bookmark.logs != AgentLogState():
        return None
    return bookmark if import_ids.issuperset(bookmark.imports) else None


def file_version(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
