"""Runs a command in a process that is forked with tokenbook already imported.

Each run still has its own process, environment and exit status, but skips the imports, which
take most of a short command's time.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Python reads these as it starts, so a test that changes one needs a new interpreter.
_START_UP_PREFIXES = ("PYTHON", "LC_", "LANG", "TZ")
_STREAMS = ("stdin", "stdout", "stderr")


def _start_up_variables(environment):
    return {k: v for k, v in environment.items() if k.startswith(_START_UP_PREFIXES)}


_AT_START = _start_up_variables(os.environ)


def can_fork(environment, options):
    has_fork = "forkserver" in multiprocessing.get_all_start_methods()
    is_supported = has_fork and set(options) <= {"input", "cwd", "timeout"}
    return is_supported and _start_up_variables(environment) == _AT_START


def run(arguments, environment, input="", cwd=None, timeout=None):
    """Like `subprocess.run(["tokenbook", *arguments], capture_output=True, text=True)`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "stdin").write_text(input, "utf-8")
        details = arguments, dict(environment), cwd or Path.cwd(), folder
        process = context.Process(target=_run_in_child, args=details)
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            if process.exitcode is None:
                process.kill()
        output = [(folder / stream).read_text("utf-8") for stream in _STREAMS[1:]]
        return subprocess.CompletedProcess(arguments, process.exitcode, *output)


def _run_in_child(arguments, environment, cwd, folder):
    from tokenbook.__main__ import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    tempfile.tempdir = None
    for number, stream in enumerate(_STREAMS):
        file = (folder / stream).open("w" if number else "r")
        os.dup2(file.fileno(), number)
    sys.stdin = open(0)  # noqa: SIM115 (multiprocessing has closed the first one)
    sys.argv = ["tokenbook", *arguments]
    main()
