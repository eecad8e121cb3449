"""Carries tag scopes into threads, pools and processes, which do not inherit a context."""

import os
from collections.abc import Sequence
from contextvars import Context, copy_context
from functools import reduce
from types import ModuleType
from typing import Any

from tokenbook.metering.tags import UNTAGGED
from tokenbook.sdk import instrument, tag_scope
from tokenbook.sdk.instrument import Method, Patches
from tokenbook.sdk.tag_scope import TagScope


class _ScopedJob:
    """A pool's job, which runs in the scopes that were active when it was submitted."""

    def __init__(self, function: Method, scopes: Sequence[TagScope]) -> None:
        self._function, self._scopes = function, scopes

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        with tag_scope.using_scopes(self._scopes):
            return self._function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Method, tuple[Any, ...]]:
        _mark_work_elsewhere(self._scopes)
        defaults = instrument.tracking.tags if instrument.tracking else UNTAGGED
        tags = reduce(lambda outer, scope: scope.tags.over(outer), self._scopes, defaults)
        return _job_in_another_process, (self._function, tags, instrument.tracked_server())


def _job_in_another_process(function: Method, tags: Any, server: Any) -> _ScopedJob:
    if not instrument.tracking:  # It was spawned, not forked.
        instrument.start_tracking(server, UNTAGGED)
    with tag_scope.using_scopes(()):
        return _ScopedJob(function, [TagScope(tags)])


def _mark_work_elsewhere(scopes: Sequence[TagScope] | None = None) -> None:
    for scope in tag_scope.active_scopes() if scopes is None else scopes:
        if cost := scope.cost and scope.cost():
            cost.has_work_elsewhere = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_mark_work_elsewhere)


def hook(library: ModuleType, patches: Patches) -> None:
    def around_start(start: Method) -> Method:
        def start_thread(self: Any) -> None:
            if patches.home and (scopes := tag_scope.active_scopes()):
                run = self.run

                def run_with_tags() -> None:
                    del self.run
                    tag_scope.inherit_scopes(scopes)
                    run()

                self.run = run_with_tags
            start(self)

        return start_thread

    def around_submit(submit: Method) -> Method:
        def submit_job(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
            if patches.home and args:
                # asyncio.to_thread submits a function that runs in a copy of the context.
                context = getattr(getattr(args[0], "func", args[0]), "__self__", None)
                if isinstance(context, Context) and tag_scope.has_had_generators:
                    tag_scope.prune_generator_scopes(context)
                args = _ScopedJob(args[0], tag_scope.active_scopes()), *args[1:]
            elif patches.home and "func" in kwargs:
                kwargs["func"] = _ScopedJob(kwargs["func"], tag_scope.active_scopes())
            return submit(pool, *args, **kwargs)

        return submit_job

    def around_create_task(create: Method) -> Method:
        def create_task(loop: Any, /, *args: Any, **kwargs: Any) -> Any:
            if patches.home and tag_scope.has_had_generators:
                if kwargs.get("context") is None:
                    kwargs["context"] = copy_context()
                tag_scope.prune_generator_scopes(kwargs["context"])
            return create(loop, *args, **kwargs)

        return create_task

    pool_methods = "apply_async", "_map_async", "imap", "imap_unordered"
    owner, methods, decorator = {
        "threading": ("Thread", ("start",), around_start),
        "concurrent.futures.thread": ("ThreadPoolExecutor", ("submit",), around_submit),
        "concurrent.futures.process": ("ProcessPoolExecutor", ("submit",), around_submit),
        "multiprocessing.pool": ("Pool", pool_methods, around_submit),
        "asyncio.base_events": ("BaseEventLoop", ("create_task",), around_create_task),
        "uvloop": ("Loop", ("create_task",), around_create_task),
    }[library.__name__]
    # Programs pass these methods around, and wrapt's proxies break pickle, copy and WeakMethod.
    for method in methods:
        patches.decorate(getattr(library, owner), method, decorator)
