"""What all processes that work ahead for a long command have in common."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

# The first process cannot keep up with more.
_MAX_CORES = 4
_MAX_UNSENT_BYTES = 2**23


def cores_to_use() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MAX_CORES)


def send_ahead(results: Iterable[bytes], send: Callable[[bytes], None]) -> None:
    """Send in a thread, so that a few more results are made while the receiver is busy."""
    unsent, unsent_bytes = deque[tuple[Future[None], int]](), 0
    with ThreadPoolExecutor(1) as sender:
        for result in results:
            unsent.append((sender.submit(send, result), len(result)))
            unsent_bytes += len(result)
            while unsent and (unsent_bytes > _MAX_UNSENT_BYTES or unsent[0][0].done()):
                sending, size = unsent.popleft()
                sending.result()
                unsent_bytes -= size
