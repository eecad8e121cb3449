"""Stores prompts and responses, in one private file for each call, outside the ledger.

The path is `bodies/<hour>-<keep_ms>/<time_ms>-<digest of the id>.json`. A body is kept for the
shorter of its folder's retention period and the current one, so new settings never extend it.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.sections import BodySettings
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import HOUR_MS, now_ms
from tokenbook.model.transcript import Transcript

BODIES_FOLDER = "bodies"
# Free space that is left for the journal, because the proxy sends no call that it cannot record.
RESERVED_BYTES = 256 * 2**20
_FOLDER_NAME = re.compile(r"([0-9]+)-([0-9]+)")
# The errors from a file that is still being written, or that a crash cut short.
_INCOMPLETE = FileNotFoundError, msgspec.DecodeError, UnicodeError


def _file_suffix(call_id: str) -> str:
    # An imported id may hold anything, so it is never part of a path.
    return f"{hashlib.blake2b(call_id.encode(), digest_size=12).hexdigest()}.json"


class BodyStore:
    """The stored prompts and responses of one home folder. Its methods raise LedgerError."""

    def __init__(self, home: Path, settings: BodySettings) -> None:
        self._root, self._settings = home / BODIES_FOLDER, settings

    def write(self, call: Call, transcript: Transcript) -> None:
        """Store a call's transcript, from which credentials must already have been removed."""
        keep_ms, time_ms = self._settings.keep_ms, call.time_ms
        if time_ms + keep_ms <= now_ms():
            return
        content = msgspec.json.encode(transcript.shortened_to(self._settings.max_kb * 1024))
        folder = self._root / f"{time_ms // HOUR_MS}-{keep_ms}"
        with self._translate_errors("stored in"):
            for each in (self._root.parent, self._root, folder):
                make_private_folder(each)
            if shutil.disk_usage(folder).free < RESERVED_BYTES:
                raise LedgerError(f"No body was stored in {self._root}: the disk is nearly full.")
            path = folder / f"{time_ms}-{_file_suffix(call.id)}"
            with open(path, "wb", opener=partial(os.open, mode=OWNER_ONLY_FILE)) as file:
                file.write(content)

    def read(self, call: Call) -> Transcript | None:
        for folder, hour, last_expired_ms in self._folders():
            if hour == call.time_ms // HOUR_MS and call.time_ms > last_expired_ms:
                path = Path(folder, f"{call.time_ms}-{_file_suffix(call.id)}")
                with self._translate_errors("read from"), suppress(*_INCOMPLETE):
                    return msgspec.json.decode(path.read_bytes(), type=Transcript)
        return None

    def is_empty(self) -> bool:
        return next(self._folders(), None) is None

    def erase(self, call_ids: Iterable[str]) -> int:
        """Delete the bodies of these calls, and return how many there were."""
        if self.is_empty():
            return 0
        suffixes = set(map(_file_suffix, call_ids))
        return self._delete(f for f in self._all_files() if f.name.partition("-")[2] in suffixes)

    def erase_where(self, should_erase: Callable[[str], bool]) -> int:
        """Delete the bodies whose JSON text matches, and return how many there were."""

        def text_of(file: os.DirEntry[str]) -> str:
            with suppress(FileNotFoundError):
                return Path(file).read_text("utf-8", "replace")
            return ""

        return self._delete(file for file in self._all_files() if should_erase(text_of(file)))

    def _all_files(self) -> Iterator[os.DirEntry[str]]:
        return (file for folder, _, _ in self._folders() for file in _files(folder))

    def delete_expired(self) -> None:
        for folder, hour, last_expired_ms in self._folders():
            if hour * HOUR_MS <= last_expired_ms:
                # Timestamps have 13 digits, so the file names sort in order of time.
                first_kept = str(last_expired_ms + 1)
                self._delete(path for path in _files(folder) if path.name < first_kept)
                if (hour + 1) * HOUR_MS <= last_expired_ms:
                    with suppress(OSError):
                        Path(folder).rmdir()

    def _folders(self) -> Iterator[tuple[str, int, int]]:
        """Yield each folder's path, its hour, and the time up to which its bodies have expired."""
        now, keep_ms = now_ms(), self._settings.keep_ms
        with self._translate_errors("listed in"):
            entries = _files(self._root)
        for entry in entries:
            if match := _FOLDER_NAME.fullmatch(entry.name):
                yield entry.path, int(match[1]), now - min(int(match[2]), keep_ms)

    def _delete(self, files: Iterable[os.DirEntry[str]]) -> int:
        deleted = 0
        with self._translate_errors("deleted from"):
            for file in files:
                with suppress(FileNotFoundError):  # Another process deleted it first.
                    Path(file).unlink()
                    deleted += 1
        return deleted

    @contextmanager
    def _translate_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LedgerError(f"Bodies cannot be {verb} {self._root}: {error.strerror}.") from error


def delete_expired_bodies(home: Path, settings: BodySettings) -> None:
    """Delete expired bodies. A failure is only logged, so that the command can continue."""
    try:
        BodyStore(home, settings).delete_expired()
    except LedgerError as error:
        logging.getLogger(__name__).error("%s", error)


def _files(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
