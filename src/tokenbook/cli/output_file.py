"""Where a command's long output goes: standard output, or a file that is whole or untouched."""

import gzip
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.ledger.journal import JOURNAL_FOLDER
from tokenbook.ledger.location import LEDGER_FILE, LOCATION_FILE
from tokenbook.model.errors import InputError

_OWN_FILES = (LEDGER_FILE, LOCATION_FILE, SETTINGS_FILE)


@contextmanager
def output_file(path: Path | None, home: Path) -> Iterator[TextIO]:
    if path is None or path == Path("-"):
        yield sys.stdout
        return
    try:
        with _replacing(path, home) as draft, _open(draft, path.suffix == ".gz") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error


def _open(path: Path, compressed: bool) -> TextIO:
    if compressed:
        return gzip.open(path, "wt", compresslevel=3, encoding="utf-8", newline="")
    return path.open("w", encoding="utf-8", newline="")


@contextmanager
def _replacing(path: Path, home: Path) -> Iterator[Path]:
    if path.exists() and not path.is_file():  # A pipe or a device is written in place.
        yield path
        return
    target, home = path.resolve(), home.resolve()
    is_ours = target.parent == home and target.name.startswith(_OWN_FILES)
    if is_ours or target.parent == home / JOURNAL_FOLDER:
        raise InputError(f"{path} is one of the ledger's own files. Choose another --output.")
    draft = target.with_name(f".{target.name[:100]}.{os.getpid()}.part")
    try:
        draft.touch(target.stat().st_mode & 0o777 if target.exists() else 0o666, exist_ok=False)
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
