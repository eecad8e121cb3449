"""Python's cycle collector, in the processes that handle calls."""

import gc


def spare_the_collector() -> None:
    """Nearly all that a call allocates is freed by reference counts; it only costs time."""
    gc.freeze()
    gc.set_threshold(20_000)
