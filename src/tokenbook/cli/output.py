"""Output for other programs: JSON, JSON Lines and CSV."""

import gzip
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import msgspec

from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.ledger.journal import JOURNAL_FOLDER
from tokenbook.ledger.location import LEDGER_FILE, LOCATION_FILE
from tokenbook.model.errors import InputError
from tokenbook.render.tables import write_csv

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


# What can steer a terminal or reorder its text: controls but the line feed, and bidi marks.
_STEERING = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def _spelled_out(text: str) -> str:
    return _STEERING.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _json_text(encoded: bytes) -> str:
    """The same value, since JSON reads these escapes. It has escaped ASCII's controls itself."""
    text = encoded.decode()
    return text if text.isascii() else _spelled_out(text)


def print_json(document: object) -> None:
    print(_json_text(msgspec.json.format(msgspec.json.encode(document), indent=2)))


def print_json_lines(documents: Iterable[object], file: TextIO | None = None) -> None:
    encode = msgspec.json.Encoder().encode
    (file or sys.stdout).writelines(f"{_json_text(encode(document))}\n" for document in documents)


def print_csv(
    columns: Sequence[str], rows: Iterable[Mapping[str, Any]], file: TextIO | None = None
) -> None:
    print_csv_values(columns, (map(row.get, columns) for row in rows), file)


def print_csv_values(
    columns: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO | None = None
) -> None:
    file = file or sys.stdout
    write_csv(columns, rows, _Terminal(file) if file.isatty() else file)


class _Terminal(io.StringIO):
    """CSV has no escapes, so a file or a pipe gets the text as it is."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, text: str) -> int:
        return self._file.write(_spelled_out(text))
