"""Carries `tags` blocks to where a context does not go by itself: threads, pools and processes."""

import os
from collections.abc import Sequence
from contextvars import Context, copy_context
from functools import reduce
from types import ModuleType
from typing import Any

from tokenbook.metering.tags import UNTAGGED
from tokenbook.sdk import instrument, tag_scope
from tokenbook.sdk.patches import Method, Patches
from tokenbook.sdk.tag_scope import TagScope


class _Job:
    """A pool's job, with the blocks that it was given in. A worker serves many in turn."""

    def __init__(self, function: Method, given_in: Sequence[TagScope]) -> None:
        self._function, self._given_in = function, given_in

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        with tag_scope.only(self._given_in):
            return self._function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Method, tuple[Any, ...]]:
        _note_leaving(self._given_in)
        defaults = instrument.tracking.tags if instrument.tracking else UNTAGGED
        tags = reduce(lambda outer, block: block.tags.over(outer), self._given_in, defaults)
        return _job_in_another_process, (self._function, tags, instrument.server_in_use())


def _job_in_another_process(function: Method, tags: Any, server: Any) -> _Job:
    if not instrument.tracking:  # It was spawned, not forked.
        instrument.track_into(server, UNTAGGED)
    with tag_scope.only(()):
        return _Job(function, [TagScope(tags, None, None)])


def _note_leaving(left: Sequence[TagScope] | None = None) -> None:
    for block in tag_scope.active_scopes() if left is None else left:
        if spent := block.spent and block.spent():
            spent.has_left_process = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_leaving)


def hook(library: ModuleType, patches: Patches) -> None:
    def around_start(start: Method) -> Method:
        def tracked(thread: Any) -> None:
            if patches.home and (lent := tag_scope.active_scopes()):
                run = thread.run

                def run_with_tags() -> None:
                    del thread.run
                    tag_scope.lend(lent)
                    run()

                thread.run = run_with_tags
            start(thread)

        return tracked

    def around_submit(submit: Method) -> Method:
        def tracked(pool: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if patches.home and arguments:
                # As asyncio.to_thread gives it: a function that runs in a copy of the context.
                context = getattr(getattr(arguments[0], "func", arguments[0]), "__self__", None)
                if isinstance(context, Context) and tag_scope.has_had_generators():
                    tag_scope.settle(context)
                arguments = _Job(arguments[0], tag_scope.active_scopes()), *arguments[1:]
            elif patches.home and "func" in keywords:
                keywords["func"] = _Job(keywords["func"], tag_scope.active_scopes())
            return submit(pool, *arguments, **keywords)

        return tracked

    def around_create_task(create: Method) -> Method:
        def tracked(loop: Any, /, *arguments: Any, **options: Any) -> Any:
            if patches.home and tag_scope.has_had_generators():
                if options.get("context") is None:
                    options["context"] = copy_context()
                tag_scope.settle(options["context"])
            return create(loop, *arguments, **options)

        return tracked

    pool_methods = "apply_async", "_map_async", "imap", "imap_unordered"
    owner, methods, around = {
        "threading": ("Thread", ("start",), around_start),
        "concurrent.futures.thread": ("ThreadPoolExecutor", ("submit",), around_submit),
        "concurrent.futures.process": ("ProcessPoolExecutor", ("submit",), around_submit),
        "multiprocessing.pool": ("Pool", pool_methods, around_submit),
        "asyncio.base_events": ("BaseEventLoop", ("create_task",), around_create_task),
        "uvloop": ("Loop", ("create_task",), around_create_task),
    }[library.__name__]
    for method in methods:
        patches.wrap(getattr(library, owner), method, around)
