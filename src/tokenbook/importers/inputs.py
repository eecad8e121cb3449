"""Finds the files to import, and gives their text in blocks of whole lines."""

import codecs
import gzip
import io
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import msgspec

from tokenbook.model.errors import InputError

MAX_LINE_BYTES = 256 * 2**20
STANDARD_INPUT = Path("-")
_BLOCK_BYTES = 2**18
_GZIP, _ZSTANDARD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


class InputPath(msgspec.Struct, frozen=True):
    path: Path
    # None for a pipe, and for a file whose fault opening it will tell.
    size: int | None
    # False for one that was found in a folder.
    is_named: bool


def find_inputs(path: Path, home: Path, fail: Callable[[OSError], None]) -> list[InputPath]:
    if path == STANDARD_INPUT or not path.is_dir():
        return [InputPath(path, _file_size(path), True)]
    found = (InputPath(file, _file_size(file), False) for file in _files_in(path, home, fail))
    return [source for source in found if source.size is not None]


def _files_in(folder: Path, home: Path, fail: Callable[[OSError], None]) -> list[Path]:
    """In order of name: Codex's names begin with their time, so a fork comes after its parent."""
    found = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        if Path(parent).samefile(home):
            # Closing a handle to the ledger would drop this process's locks on it.
            folders[:] = [name for name in folders if name != "journal"]
            own = "ledger.db", "clickhouse.db", "import.lock", "migrate.lock"
            names[:] = [name for name in names if not name.startswith(own)]
        found += [(name, parent) for name in names]
    return [Path(parent, name) for name, parent in sorted(found)]


def _file_size(path: Path) -> int | None:
    with suppress(OSError):
        if path != STANDARD_INPUT and stat.S_ISREG((facts := path.stat()).st_mode):
            return facts.st_size
    return None


@contextmanager
def decompressed(file: io.BufferedReader) -> Iterator[io.BufferedIOBase]:
    """Inside, whatever goes wrong with the file's bytes is an InputError."""
    text: io.BufferedIOBase = file
    faults: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
    try:
        start = file.peek(len(_ZSTANDARD))
        if start.startswith(_GZIP):
            text = gzip.GzipFile(fileobj=file)
        elif start.startswith(_ZSTANDARD):  # As Codex keeps its older logs.
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
            text, faults = zstd.ZstdFile(file), (*faults, zstd.ZstdError)
        yield text
    except faults as error:
        raise InputError(getattr(error, "strerror", None) or str(error)) from None


def skip_if_same(text: io.BufferedIOBase, size: int, checksum: int) -> bool:
    """Moves past that many bytes, if they are still the ones that were read before."""
    found = 0
    while size and (data := text.read(min(size, _BLOCK_BYTES))):
        size, found = size - len(data), zlib.crc32(data, found)
    is_same = not size and found == checksum
    if not is_same:
        text.seek(0)
    return is_same


def blocks(text: io.BufferedIOBase) -> Iterator[bytes]:
    """Only the last can lack a line's end."""
    held: list[bytes] = []
    held_bytes = 0
    while data := text.read1(_BLOCK_BYTES):
        end = data.rfind(b"\n") + 1
        if end:
            yield b"".join([*held, memoryview(data)[:end]])
            held, held_bytes = [], 0
        held.append(data[end:])
        held_bytes += len(data) - end
        if held_bytes > MAX_LINE_BYTES:
            raise InputError(f"it has a line that is longer than {MAX_LINE_BYTES // 2**20} MB")
    if held_bytes:
        yield b"".join(held)


def read_head(text: io.BufferedIOBase) -> tuple[bytes, Iterator[bytes]]:
    """Enough of a file's start to tell what it is, and all of its blocks."""
    rest = blocks(text)
    head = b""
    try:
        while len(head) < _BLOCK_BYTES // 2 and (block := next(rest, None)):
            head += block
    except (OSError, EOFError) as fault:
        if not head:
            raise
        rest = _raising(fault)  # What came before the fault still goes in.
    if is_document(head):
        document = bytearray(head)
        for block in rest:
            document += block
            if len(document) > MAX_LINE_BYTES:
                raise InputError(f"it is one JSON document of over {MAX_LINE_BYTES // 2**20} MB")
        head = bytes(document)
    return head, chain([head], rest)


def _raising(fault: Exception) -> Iterator[bytes]:
    yield from ()
    raise fault


def is_document(head: bytes) -> bool:
    """Whether this is one JSON object spread over many lines."""
    return _start(head).partition(b"\n")[0].rstrip() == b"{"


def is_array(head: bytes) -> bool:
    return _start(head).startswith(b"[")


def may_hold_objects(head: bytes) -> bool:
    return _start(head)[:1] in b"{" or bool(re.search(rb"\n[ \t]*{", head))


def utf16_start(head: bytes) -> str:
    """Empty unless the text is UTF-16."""
    is_marked = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return head[:64].decode("utf-16", "replace").lstrip() if is_marked else ""


def _start(head: bytes) -> bytes:
    return head[:1024].removeprefix(codecs.BOM_UTF8).lstrip()
