"""The `tags` blocks that are in force for the code that is running.

A context variable alone follows tasks, but not generators: a block inside one would leak to its
consumer at each `yield`, and be lost where each step runs in a new context, as in Starlette. So
such a block is tied to its generator's frame, and is in force while that frame is on the stack.
"""

import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType
from typing import TYPE_CHECKING

from tokenbook.metering.tags import Tags
from tokenbook.sdk.diagnostics import warn_once

if TYPE_CHECKING:
    from tokenbook.sdk.scope_cost import ScopeCost

# These drive a generator as a context manager, whose block is meant for the code that it yields to.
_YIELDS_TO_ITS_BODY = ("contextlib", "_pytest.")


class TagScope:
    def __init__(self, tags: Tags, spent: "ScopeCost | None", opened_in: FrameType | None) -> None:
        self.tags = tags
        # Weak, so that a block around a whole server collects nothing unless someone will read it.
        self.spent = weakref.ref(spent) if spent else None
        self.is_open = True
        self.generator = _generator_of(opened_in)
        self.runner = _runner() if self.generator else None
        self.inside = (
            [block for block in active_scopes() if block.generator] if _in_generators else []
        )
        if self.generator:
            global _has_had_generators  # noqa: PLW0603
            _has_had_generators = True
            _in_generators.setdefault(self.generator, []).append(self)
        _entered.set((*(b for b in _entered.get() if b.is_open or self._needs(b)), self))

    def _needs(self, closed: "TagScope") -> bool:
        """A task keeps the blocks that it began in, but a chain of tasks must not pile them up."""
        if closed.generator and closed.runner == _runner():
            return False
        is_read = closed.spent and closed.spent()
        return bool(is_read or closed.tags.as_dict().keys() - self.tags.as_dict().keys())

    def close(self) -> None:
        self.is_open = False
        if self.generator:
            others = [block for block in _in_generators.pop(self.generator) if block is not self]
            if others:
                _in_generators[self.generator] = others
        elif self not in _entered.get():
            warn_once(
                "a tags block ended in another context than it began in, so it may have tagged "
                "nothing. In FastAPI, make the dependency `async def`, or use TagMiddleware."
            )
        # Not by a token, as generators end out of order and in other contexts.
        _entered.set(tuple(block for block in _entered.get() if block is not self))


_entered: ContextVar[tuple[TagScope, ...]] = ContextVar("tokenbook_blocks", default=())
# From the thread that started this one. They lapse, since a worker may outlive its first job.
_lent: ContextVar[tuple[TagScope, ...]] = ContextVar("tokenbook_lent_blocks", default=())
# By the id of the frame: a reference to it would keep an abandoned generator alive.
_in_generators: dict[int, list[TagScope]] = {}
_has_had_generators = False


def active_scopes() -> Sequence[TagScope]:
    """The outermost first."""
    if not (_has_had_generators or _lent.get()):
        return _entered.get()
    lent = [block for block in _lent.get() if block.is_open]
    # A task that was started inside a generator's block keeps it while the generator waits.
    blocks = [b for b in _entered.get() if not b.generator or b.runner != _runner()]
    for running in _of_running_generators() if _in_generators else ():
        outer = [b for b in blocks if b is not running and running not in b.inside]
        blocks = [*outer, running, *(b for b in blocks if running in b.inside)]
    return lent + blocks


def lend(blocks: Sequence[TagScope]) -> None:
    _lent.set(tuple(blocks))


@contextmanager
def only(blocks: Sequence[TagScope]) -> Iterator[None]:
    entered, lent = _entered.set(tuple(blocks)), _lent.set(())
    try:
        yield
    finally:
        _entered.reset(entered)
        _lent.reset(lent)


def has_had_generators() -> bool:
    return _has_had_generators


def settle(context: Context) -> None:
    """Give a context that is about to run apart the blocks of just the generators running now."""
    here, theirs = active_scopes(), context.get(_entered, ())
    kept = [block for block in theirs if not block.generator or block in here]
    kept += [block for block in here if block.generator and block not in kept]
    if kept != list(theirs):
        with suppress(RuntimeError):  # It is running already.
            context.run(_entered.set, tuple(kept))


def _of_running_generators() -> list[TagScope]:
    found: list[TagScope] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        found[:0] = _in_generators.get(id(frame), ())
        frame = frame.f_back
    return found


def _generator_of(frame: FrameType | None) -> int | None:
    while frame:
        is_generator = frame.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)
        if not _drives_context_managers(frame.f_back if is_generator else frame):
            return id(frame) if is_generator else None
        frame = frame.f_back
    return None


def _drives_context_managers(frame: FrameType | None) -> bool:
    return bool(frame and frame.f_globals.get("__name__", "").startswith(_YIELDS_TO_ITS_BODY))


def _runner() -> object:
    """The task that is running, or else the thread."""
    asyncio = sys.modules.get("asyncio")
    task = asyncio and asyncio._get_running_loop() and asyncio.current_task()
    return weakref.ref(task or threading.current_thread())
