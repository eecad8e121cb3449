"""Sets up a child process that gives way to other work, and ends with its parent."""

import multiprocessing
import os
import signal
import sys
import threading

from tokenbook.config.logs import log_to_stderr

_BELOW_NORMAL_PRIORITY_CLASS = 0x4000


def become_background_child(niceness: int) -> None:
    _lower_priority(niceness)
    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log_to_stderr()


def _lower_priority(niceness: int) -> None:
    if sys.platform == "win32":
        import ctypes

        this_process = ctypes.c_void_p(-1)
        ctypes.windll.kernel32.SetPriorityClass(this_process, _BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(niceness)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
