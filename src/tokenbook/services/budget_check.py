"""Checks budgets and sends due alerts in a process of its own, where no `serve` may be running.

A tracked program can then fork or exit at any time, and a slow channel delays nobody. The alert
history makes sure that each alert is sent once, however many processes check.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# How long a caller waits for the warnings, and then for their alerts to be sent.
_ANSWER_SECONDS, _DELIVERY_SECONDS = 4, 1.5


def run_budget_check(
    home: Path, may_wait: bool = True, known: list[str] | None = None
) -> list[str]:
    """Return the warnings about budgets. Sending alerts goes on after this, if it takes long.

    With a budget near its limit it waits briefly for them, since a container may be about to stop.
    A caller that has the warnings already passes them as `known`.
    """

    def own_warnings() -> list[str]:
        return _warnings(home) if known is None else known

    # A frozen or embedded Python's executable is the program itself.
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        return own_warnings()
    with tempfile.TemporaryFile() as answer:
        process = _start(home, answer.fileno(), known is not None)
        deadline = time.monotonic() + _ANSWER_SECONDS * may_wait
        while time.monotonic() < deadline and process.poll() is None:
            if os.fstat(answer.fileno()).st_size:
                break
            time.sleep(0.005)
        if not os.fstat(answer.fileno()).st_size:
            # If it has failed, this Python may be unable to find tokenbook from a fresh start.
            return own_warnings() if may_wait and process.returncode is not None else []
        answer.seek(0)
        warnings = known or list(filter(None, answer.read().decode(errors="replace").split("\n")))
    with suppress(subprocess.TimeoutExpired):
        process.wait(_DELIVERY_SECONDS if warnings else 0)
    return warnings


class _Detached(subprocess.Popen[bytes]):
    def __del__(self) -> None:
        """It is meant to outlive this process, so that needs no ResourceWarning."""


# Kept until they have ended, so that none stays a zombie.
_started: list[_Detached] = []


def _start(home: Path, answer: int, only_alerts: bool) -> _Detached:
    _started[:] = [process for process in _started if process.poll() is None]
    # `-S` and the path leave out whatever instruments the program's own processes at start-up.
    path = [entry for entry in sys.path if entry] + [str(Path(__file__).parents[2])]
    process = _Detached(
        [sys.executable, "-S", "-P", "-m", __name__, str(home), *["alerts"] * only_alerts],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        stdin=subprocess.DEVNULL,
        stdout=answer,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    _started.append(process)
    return process


def _warnings(home: Path) -> list[str]:
    from tokenbook.services.status import budget_notes_of

    return budget_notes_of(home)


def _main(home: Path, only_alerts: bool) -> None:
    from tokenbook.config.loading import load_settings

    warnings = [] if only_alerts else _warnings(home)
    # One write, which is never empty, tells the parent that the answer is whole.
    os.write(sys.stdout.fileno(), "\n".join([*warnings, "\n"]).encode())
    if only_alerts or warnings or load_settings(home).has_channels:
        from tokenbook.services.alerts import check_and_notify

        check_and_notify(home)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2:] == ["alerts"])
