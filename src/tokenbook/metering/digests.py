"""Ids for records that are named after their content, so that a second telling is a replay."""

import hashlib
from collections import Counter


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def numbered(name: str, occurrences: Counter[str] | None, time_ms: int | None = None) -> str:
    """Another digest for each time that the same content comes again in one file."""
    if occurrences is None:
        return name
    # Led by the time, so that the counts of one batch lie together on disk.
    content = f"{time_ms or 0:x}{name}"
    times = occurrences[content] = occurrences[content] + 1
    return name if times == 1 else digest(f"{name} {times}".encode())
