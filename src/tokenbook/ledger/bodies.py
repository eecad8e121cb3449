"""Stored prompts and answers: one private file for each call, apart from the ledger.

The path is `bodies/<hour>-<keep_ms>/<time_ms>-<digest of the id>.json`. A body is kept for the
shorter of its folder's period and the one that is set now, so no change of settings prolongs it.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.sections import BodySettings
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import now_ms
from tokenbook.model.transcript import Transcript

BODIES_FOLDER = "bodies"
# Left for the journal, without which the proxy sends no call.
RESERVED_BYTES = 256 * 2**20
_HOUR_MS = 3_600_000
_FOLDER_NAME = re.compile(r"([0-9]+)-([0-9]+)")


def _ending(call_id: str) -> str:
    # An imported id may hold anything, so it is never part of a path.
    return f"{hashlib.blake2b(call_id.encode(), digest_size=12).hexdigest()}.json"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, OWNER_ONLY_FILE)


class BodyStore:
    def __init__(self, home: Path, settings: BodySettings) -> None:
        self._root, self._settings = home / BODIES_FOLDER, settings

    def write(self, call: Call, transcript: Transcript) -> None:
        """Raises LedgerError. The transcript must have been cleared of credentials."""
        keep_ms, time_ms = self._settings.keep_ms, call.time_ms
        if time_ms + keep_ms <= now_ms():
            return
        content = msgspec.json.encode(transcript.shortened_to(self._settings.max_kb * 1024))
        folder = self._root / f"{time_ms // _HOUR_MS}-{keep_ms}"
        try:
            for each in (self._root.parent, self._root, folder):
                make_private_folder(each)
            if shutil.disk_usage(folder).free < RESERVED_BYTES:
                raise LedgerError(f"Bodies are not stored in {self._root}: the disk is near full.")
            with open(folder / f"{time_ms}-{_ending(call.id)}", "wb", opener=_private) as file:
                file.write(content)
        except OSError as error:
            raise self._failure("stored in", error) from error

    def read(self, call: Call) -> Transcript | None:
        for folder, hour, last_expired_ms in self._folders():
            if hour == call.time_ms // _HOUR_MS and call.time_ms > last_expired_ms:
                path = Path(folder, f"{call.time_ms}-{_ending(call.id)}")
                try:
                    return msgspec.json.decode(path.read_bytes(), type=Transcript)
                except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
                    continue  # It is still being written, or a crash cut it.
                except OSError as error:
                    raise self._failure("read from", error) from error
        return None

    def erase(self, call_ids: Iterable[str]) -> int:
        """How many were deleted. Raises LedgerError if one stays."""
        endings = set(map(_ending, call_ids))
        return self._delete(
            path
            for folder, _, _ in self._folders()
            for path in _files(folder)
            if path.name.partition("-")[2] in endings
        )

    def erase_where(self, is_unwanted: Callable[[str], bool]) -> int:
        """By their JSON. Raises LedgerError if one stays."""

        def text_of(file: os.DirEntry[str]) -> str:
            with suppress(FileNotFoundError):
                return Path(file).read_text("utf-8", "replace")
            return ""

        files = (file for folder, _, _ in self._folders() for file in _files(folder))
        return self._delete(file for file in files if is_unwanted(text_of(file)))

    def delete_expired(self) -> None:
        """Raises LedgerError if one stays."""
        for folder, hour, last_expired_ms in self._folders():
            if hour * _HOUR_MS <= last_expired_ms:
                # Times of calls have 13 digits, so their names sort as they do.
                first_kept = str(last_expired_ms + 1)
                self._delete(path for path in _files(folder) if path.name < first_kept)
                if (hour + 1) * _HOUR_MS <= last_expired_ms:
                    with suppress(OSError):
                        Path(folder).rmdir()

    def _folders(self) -> Iterator[tuple[str, int, int]]:
        """Each one's path, its hour, and the time of the last call whose body has expired in it."""
        now, keep_ms = now_ms(), self._settings.keep_ms
        try:
            entries = _files(self._root)
        except OSError as error:
            raise self._failure("listed in", error) from error
        for entry in entries:
            if found := _FOLDER_NAME.fullmatch(entry.name):
                yield entry.path, int(found[1]), now - min(int(found[2]), keep_ms)

    def _delete(self, files: Iterable[os.DirEntry[str]]) -> int:
        deleted = 0
        try:
            for file in files:
                with suppress(FileNotFoundError):  # Another process was first.
                    Path(file).unlink()
                    deleted += 1
        except OSError as error:
            raise self._failure("deleted from", error) from error
        return deleted

    def _failure(self, what: str, error: OSError) -> LedgerError:
        return LedgerError(f"Bodies cannot be {what} {self._root}: {error.strerror}.")


def delete_expired_bodies(home: Path, settings: BodySettings) -> None:
    """For a command, which has other work and goes on with it."""
    try:
        BodyStore(home, settings).delete_expired()
    except LedgerError as error:
        logging.getLogger(__name__).error("%s", error)


def _files(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
