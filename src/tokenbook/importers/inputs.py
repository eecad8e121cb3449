"""Finds the files to import, decompresses them, and reads them in blocks of whole lines."""

import codecs
import gzip
import io
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

import msgspec

from tokenbook.model.errors import InputError
from tokenbook.wire.compression import load_zstd

MAX_LINE_BYTES = 256 * 2**20
STANDARD_INPUT = Path("-")
# Larger blocks make the allocator return memory to the system, and fetch it again, for each file.
_BLOCK_BYTES, _HEAD_BYTES = 2**16, 2**17
_LINES_TO_SNIFF = 200
_GZIP, _ZSTANDARD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


class InputPath(msgspec.Struct, frozen=True):
    """A file or pipe to import."""

    path: Path
    # None for a pipe, or for a file that cannot be read; opening it then reports why.
    size: int | None
    # True if the user named it, and False if it was found in a folder.
    is_named: bool
    # The real path of a file that has a size.
    key: bytes | None


def find_inputs(path: Path, home: Path, on_error: Callable[[OSError], None]) -> list[InputPath]:
    if path == STANDARD_INPUT or not path.is_dir():
        return [_input(path, True)]
    inputs = (_input(file, False) for file in _files_in(path, home, on_error))
    return [each for each in inputs if each.size is not None]


def _input(path: Path, is_named: bool) -> InputPath:
    size = _file_size(path)
    if size is None:
        return InputPath(path, None, is_named, None)
    return InputPath(path, size, is_named, os.fsencode(os.path.realpath(path)))


def _files_in(folder: Path, home: Path, on_error: Callable[[OSError], None]) -> list[Path]:
    """Sort by name. Codex's file names start with a time, so a fork follows its parent."""
    files = []
    for parent, folders, names in os.walk(folder, onerror=on_error):
        if Path(parent).samefile(home):
            # Closing a handle to the ledger would drop this process's locks on it.
            folders[:] = [name for name in folders if name != "journal"]
            own = "ledger.db", "clickhouse.db", "import.lock", "import-writer.lock", "migrate.lock"
            names[:] = [name for name in names if not name.startswith(own)]
        files += [(name, parent) for name in names]
    return [Path(parent, name) for name, parent in sorted(files)]


def _file_size(path: Path) -> int | None:
    with suppress(OSError):
        if path != STANDARD_INPUT and stat.S_ISREG((info := path.stat()).st_mode):
            return info.st_size
    return None


@contextmanager
def decompressed(file: io.BufferedReader) -> Iterator[io.BufferedIOBase]:
    """Yield the file's decompressed bytes. Read errors inside the block become InputError."""
    text: io.BufferedIOBase = file
    errors: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
    try:
        start = file.peek(len(_ZSTANDARD))
        if start.startswith(_GZIP):
            text = gzip.GzipFile(fileobj=file)
        elif start.startswith(_ZSTANDARD):  # Codex compresses its older logs with Zstandard.
            zstd = load_zstd()
            text, errors = zstd.ZstdFile(file), (*errors, zstd.ZstdError)
        yield text
    except errors as error:
        raise InputError(getattr(error, "strerror", None) or str(error)) from None


def skip_if_same(text: io.BufferedIOBase, size: int, checksum: int) -> bool:
    """Skip `size` bytes if they match the checksum, and return whether they did."""
    crc = 0
    while size and (data := text.read(min(size, _BLOCK_BYTES))):
        size, crc = size - len(data), zlib.crc32(data, crc)
    if not size and crc == checksum:
        return True
    text.seek(0)
    return False


def blocks(text: io.BufferedIOBase) -> Iterator[bytes]:
    """Yield blocks of whole lines. Only the last block may lack a final newline."""
    pending: list[bytes] = []
    pending_bytes = 0
    while data := text.read1(_BLOCK_BYTES):
        if end := data.rfind(b"\n") + 1:
            yield b"".join([*pending, memoryview(data)[:end]])
            pending, pending_bytes = [], 0
        pending.append(data[end:])
        pending_bytes += len(data) - end
        if pending_bytes > MAX_LINE_BYTES:
            raise InputError(f"it has a line that is longer than {MAX_LINE_BYTES // 2**20} MB")
    if pending_bytes:
        yield b"".join(pending)


def read_head(text: io.BufferedIOBase) -> tuple[bytes, Iterator[bytes]]:
    """Return enough of a file's start to identify it, and an iterator over all its blocks."""
    rest = blocks(text)
    head = b""
    try:
        while len(head) < _HEAD_BYTES and (block := next(rest, None)):
            head += block
    except (OSError, EOFError) as error:
        if not head:
            raise
        rest = _raising(error)  # The data before the error is still imported.
    if is_document(head):
        document = bytearray(head)
        for block in rest:
            document += block
            if len(document) > MAX_LINE_BYTES:
                raise InputError(f"it is one JSON document of over {MAX_LINE_BYTES // 2**20} MB")
        head = bytes(document)
    return head, chain([head], rest)


def first_lines(head: bytes) -> Iterator[bytes]:
    """A file in a folder is skipped if none of these is recognised."""
    return iter([head]) if is_document(head) else islice(io.BytesIO(head), _LINES_TO_SNIFF)


def _raising(error: Exception) -> Iterator[bytes]:
    yield from ()
    raise error


def is_document(head: bytes) -> bool:
    """Return whether this is one JSON object spread over many lines."""
    return _start(head).partition(b"\n")[0].rstrip() == b"{"


def check_json_lines(head: bytes) -> None:
    """Raise InputError if the file cannot have one object on each line."""
    first = _start(head)[:1]
    if first == b"[":
        raise InputError("it is a JSON array; put one exchange on each line, as jq -c '.[]' does")
    if first not in (b"{", b"") and not re.search(rb"\n[ \t]*{", head):
        raise InputError(
            "it is not JSON Lines, since no line begins with {, nor a table with columns for "
            "a model and its tokens; --column FIELD=TITLE names them"
        )


def _start(head: bytes) -> bytes:
    return head[:1024].removeprefix(codecs.BOM_UTF8).lstrip()
