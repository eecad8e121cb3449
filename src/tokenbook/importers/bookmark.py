"""How much of a file has been imported, and what that part held."""

import zlib
from pathlib import Path

import msgspec

from tokenbook.importers.lines import AgentLogState

MAX_LISTED_REJECTIONS = 100


class ImportOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user says of the files. Under other options a file is read again."""

    billed: bool = False
    provider: str | None = None
    model: str | None = None
    batch: bool = False
    pages: int | None = None

    @property
    def describe_replies(self) -> bool:
        return bool(self.provider or self.model or self.batch or self.pages)


class Bookmark(msgspec.Struct, omit_defaults=True):
    options: ImportOptions
    logs: AgentLogState
    # What `file_version` gave before the file was read, if it was then read to its end.
    version: list[int] | None = None
    # Of the text, after any decompression.
    size: int = 0
    checksum: int = 0
    lines: int = 0
    calls: int = 0
    free: int = 0
    rejected: int = 0
    # Each follows the file's name in a message.
    rejections: list[str] = []
    has_agent_calls: bool = False
    # Whether a line before the first call counted tokens.
    has_counts: bool = False

    @property
    def hides_calls(self) -> bool:
        """As a log does when its agent has begun to write them in another way."""
        return self.has_counts and not self.calls

    def move_past(self, text: memoryview, lines: int) -> None:
        self.size += len(text)
        self.checksum = zlib.crc32(text, self.checksum)
        self.lines += lines

    def reject(self, number: int, cause: object) -> str | None:
        """Counts a line, and returns what is to be said of it."""
        self.rejected += 1
        if self.rejected <= MAX_LISTED_REJECTIONS:
            self.rejections.append(f", line {number}: {cause}")
        elif self.rejected == MAX_LISTED_REJECTIONS + 1:
            self.rejections.append(f": from line {number} on, rejected lines are only counted")
        else:
            return None
        return self.rejections[-1]


_BOOKMARK = msgspec.json.Decoder(Bookmark)


def usable_bookmark(stored: bytes | None, options: ImportOptions) -> Bookmark | None:
    try:
        bookmark = _BOOKMARK.decode(stored) if stored else None
    except msgspec.ValidationError:  # Another version's. Reading again adds nothing twice.
        return None
    return bookmark if bookmark and bookmark.size and bookmark.options == options else None


def file_version(path: Path) -> list[int]:
    facts = path.stat()
    return [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino]
