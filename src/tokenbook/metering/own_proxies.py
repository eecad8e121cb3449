"""Where a home folder's own proxies are listening, so that a tracker leaves their calls to them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.model.errors import LedgerError

_FOLDER = "proxies"
_LOOPBACK_WITHIN = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _lock_path(home: Path, host: str, port: int) -> str:
    return f"{home}/{_FOLDER}/{host.replace(':', '.')}-{port}.lock"


@contextmanager
def announce_proxy(home: Path, host: str, port: int) -> Iterator[None]:
    """The sign is a lock, which the system takes down however the process ends."""
    sign = Path(_lock_path(home, _LOOPBACK_WITHIN.get(host, host), port))
    lock = filelock.FileLock(sign, timeout=10, mode=OWNER_ONLY_FILE, thread_local=False)
    try:
        make_private_folder(home)
        make_private_folder(sign.parent)
        lock.acquire()
    except OSError as error:
        raise LedgerError(f"{sign} cannot be written: {error.strerror or error}.") from error
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            sign.unlink()


def is_own_proxy(home: Path, host: str, port: int) -> bool:
    for address in ("127.0.0.1", "::1") if host == "localhost" else (host,):
        if os.access(sign := _lock_path(home, address, port), os.F_OK):
            try:
                with filelock.FileLock(sign, timeout=0, mode=OWNER_ONLY_FILE):
                    pass
            except filelock.Timeout:
                return True
            with suppress(OSError):  # Left by one that was killed.
                Path(sign).unlink()
    return False
