"""Two ways to fill the disk for the processes under test, and for no one else."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

_OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


def start_again_with_own_mounts(*arguments):
    """Returns only where the system does not allow it. What is mounted there ends with the run."""
    with suppress(OSError, subprocess.CalledProcessError):
        trial = [*_OWN_MOUNTS, "mount", "-t", "tmpfs", "-o", "size=4k", "faults", "/tmp"]
        subprocess.run(trial, check=True, capture_output=True)
        os.execvp("unshare", [*_OWN_MOUNTS, sys.executable, *arguments])


class SmallDisk:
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
        """Yields a function that takes up any room that has come free."""

        def fill():
            with suppress(OSError):
                while ballast.tell() < self._megabytes * 2**20:
                    ballast.write(bytes(2**20))

        path = self._folder / "ballast"
        with path.open("wb", buffering=0) as ballast:
            path.unlink()
            yield fill


class FileSizeLimit:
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
            yield lambda: limit(100)  # Not 0, so that lines are torn.
        finally:
            limit(usual[0])
