"""Two ways to simulate a full disk that affect only the processes under test."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

_OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


def reexec_in_mount_namespace(*arguments):
    """Restart this program with private mounts. It returns only if the system forbids that."""
    with suppress(OSError, subprocess.CalledProcessError):
        trial = [*_OWN_MOUNTS, "mount", "-t", "tmpfs", "-o", "size=4k", "faults", "/tmp"]
        subprocess.run(trial, check=True, capture_output=True)
        os.execvp("unshare", [*_OWN_MOUNTS, sys.executable, *arguments])


class SmallDisk:
    """A small tmpfs that can be filled."""

    def __init__(self, folder, megabytes):
        self.name = f"a tmpfs of {megabytes} MB"
        self._folder, self._megabytes = folder, megabytes

    def __enter__(self):
        size = f"size={self._megabytes}m"
        subprocess.run(["mount", "-t", "tmpfs", "-o", size, "faults", self._folder], check=True)
        return self

    def __exit__(self, *details):
        subprocess.run(["umount", "--lazy", self._folder], check=True)

    @contextmanager
    def full(self, home):
        """Yield a function that fills any space that has become free."""

        def fill():
            with suppress(OSError):
                while filler.tell() < self._megabytes * 2**20:
                    filler.write(bytes(2**20))

        path = self._folder / "filler"
        with path.open("wb", buffering=0) as filler:
            path.unlink()
            yield fill


class FileSizeLimit:
    """Simulates a full disk with RLIMIT_FSIZE, where mounting is not allowed."""

    name = "a file-size limit on the processes"

    def __enter__(self):
        return self

    def __exit__(self, *details):
        pass

    @contextmanager
    def full(self, home):
        def limit(size):
            for process in home.processes():
                with suppress(psutil.NoSuchProcess):
                    process.rlimit(resource.RLIMIT_FSIZE, (size, usual[1]))

        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            yield lambda: limit(100)  # Not 0, so that some lines are half written.
        finally:
            limit(usual[0])
