"""A process on another machine holds no lock here, so it shows that it lives by a file's time."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenbook.config.home import OWNER_ONLY_FILE
from tokenbook.model.errors import LedgerError

LEASE_SECONDS = 30


@contextmanager
def renew_lease(folder: Path, writer: str, is_last: bool) -> Iterator[None]:
    """Before and after its records are journalled, so that none is left with no lease."""
    lease = folder / f"{writer}.lease"
    try:
        lease.touch(OWNER_ONLY_FILE)
        yield
        lease.touch(OWNER_ONLY_FILE)
        if is_last:
            with suppress(FileNotFoundError):
                os.utime(lease, (0, 0))
    except OSError as error:
        raise LedgerError(
            f"The journal in {folder} cannot be written: {error.strerror}."
        ) from error


def expired_leases(folder: Path) -> list[Path]:
    """A file named after each writer that has gone, to be deleted once its calls are closed."""
    for lease in folder.glob("*.lease"):
        with suppress(OSError):
            if lease.stat().st_mtime < time.time() - LEASE_SECONDS:
                lease.replace(lease.with_suffix(".lapsed"))
    return list(folder.glob("*.lapsed"))
