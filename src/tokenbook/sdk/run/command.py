"""Runs the command as a shell would, and passes signals on to it."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from tokenbook.model.errors import TokenbookError

_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT", "SIGBREAK")
_ENDING = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGBREAK")


class NotStarted(TokenbookError):
    def __init__(self, name: str, error: OSError) -> None:
        super().__init__(f"{name} cannot be run: {error.strerror}.")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


async def run_command(
    command: Sequence[str], environment: Mapping[str, str], on_late_signal: Callable[[], object]
) -> int:
    """Its exit status, which is minus the number of a signal that ended it."""
    loop = asyncio.get_running_loop()
    started: list[subprocess.Popen[bytes]] = []

    def pass_on(number: signal.Signals) -> None:
        child = started[0]
        if child.returncode is not None:
            if number.name in _ENDING:
                on_late_signal()
        elif not (number.name in _FROM_THE_KEYBOARD and _has_the_keyboard()):
            child.send_signal(number)

    def handle(number: int, _: object) -> None:
        with suppress(RuntimeError):  # The loop has ended, and only the summary is left.
            loop.call_soon_threadsafe(pass_on, signal.Signals(number))

    for name in _PASSED_ON:
        # One that is ignored, as under nohup, must stay so for the command.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), handle)
    try:
        started.append(subprocess.Popen(command, env=environment, close_fds=False))
    except OSError as error:
        raise NotStarted(command[0], error) from None
    return await asyncio.to_thread(started[0].wait)


def _has_the_keyboard() -> bool:
    """If so, the command has had Ctrl-C from the terminal, and a second would mean "at once"."""
    if not hasattr(os, "tcgetpgrp"):
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
