"""`tokenbook.tags`, as a block and as a decorator, and the same for a whole ASGI request."""

import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, cast

from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.errors import InputError
from tokenbook.sdk import instrument, tag_scope
from tokenbook.sdk.diagnostics import warn_once
from tokenbook.sdk.program_tags import tags_of_program
from tokenbook.sdk.scope_cost import ScopeCost
from tokenbook.sdk.tag_scope import TagScope

Function = TypeVar("Function", bound=Callable[..., Any])


class Tagged:
    """One of these can be entered again, and by several threads or tasks at once."""

    def __init__(self, given: Tags) -> None:
        self._tags = given
        self._open: list[TagScope] = []

    def __enter__(self) -> ScopeCost:
        spent = ScopeCost()
        self._open.append(TagScope(_for_one_run(self._tags), spent, sys._getframe(1)))
        return spent

    def __exit__(self, *details: object) -> None:
        ours = self._open
        if len(ours) > 1:
            ours = [block for block in tag_scope.active_scopes() if block in ours] or ours
        block = ours[-1]
        self._open.remove(block)
        block.close()

    def __call__(self, function: Function) -> Function:
        def run_tags() -> Tags:
            return _for_one_run(self._tags)

        def call(*arguments: Any, **keywords: Any) -> Any:
            given = run_tags()
            with _block(given):
                result = function(*arguments, **keywords)
            # As when the function is itself another decorator's wrapper, or returns a lazy stream.
            if inspect.iscoroutine(result):
                return _awaited(given, result)
            if inspect.isgenerator(result):
                return _stepped(given, result)
            return (
                _stepping(lambda: given, lambda: result)() if inspect.isasyncgen(result) else result
            )

        # Frameworks choose how to run a function by its kind, so the wrapper keeps it.
        async def coroutine(*arguments: Any, **keywords: Any) -> Any:
            return await _awaited(run_tags(), function(*arguments, **keywords))

        def generator(*arguments: Any, **keywords: Any) -> Generator[Any, Any, Any]:
            return (yield from _stepped(run_tags(), function(*arguments, **keywords)))

        wrapper: Callable[..., Any] = call
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.isasyncgenfunction(function):
            wrapper = _stepping(run_tags, function)
        elif inspect.isclass(function) or not callable(function):
            raise TypeError("tokenbook.tags decorates functions; put it right above the `def`.")
        return cast(Function, wraps(function)(wrapper))


def tags(**given: object) -> Tagged:
    """Tag the calls inside a `with` block or a decorated function. Inner tags win.

    With `limit_usd`, each run of it may spend that much, and further calls are turned down.
    """
    return Tagged(tags_of_program(given))


def _for_one_run(given: Tags) -> Tags:
    if given.limits and not instrument.tracking:
        raise InputError("limit_usd can only stop calls that are tracked. Call tokenbook.track()")
    return given.renewed()


@contextmanager
def _block(given: Tags) -> Iterator[None]:
    block = TagScope(given, None, None)
    try:
        yield
    finally:
        block.close()


async def _awaited(given: Tags, awaitable: Awaitable[Any]) -> Any:
    with _block(given):
        result = await awaitable
    return _stepping(lambda: given, lambda: result)() if inspect.isasyncgen(result) else result


def _stepped(given: Tags, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """The tags are in force for each step, and not between them."""
    step: Callable[[], Any] = partial(steps.send, None)
    while True:
        try:
            with _block(given):
                value = step()
        except StopIteration as end:
            return end.value
        try:
            step = partial(steps.send, (yield value))
        except GeneratorExit:
            with _block(given):
                steps.close()
            raise
        except BaseException as thrown:
            step = partial(steps.throw, thrown)


def _stepping(run_tags: Callable[[], Tags], function: Callable[..., Any]) -> Callable[..., Any]:
    async def stepped(*arguments: Any, **keywords: Any) -> AsyncGenerator[Any, Any]:
        given, steps = run_tags(), function(*arguments, **keywords)
        step = steps.asend(None)
        while True:
            try:
                with _block(given):
                    value = await step
            except StopAsyncIteration:
                return
            try:
                step = steps.asend((yield value))
            except GeneratorExit:
                with _block(given):
                    await steps.aclose()
                raise
            except BaseException as thrown:
                step = steps.athrow(thrown)

    return stepped


class TagMiddleware:
    """ASGI middleware that tags all of a request's calls, those of its streamed reply included.

    Each tag is a value, or a function from the request's ASGI scope to one.
    """

    def __init__(self, app: Callable[..., Awaitable[None]], **given: Any) -> None:
        self._app = app
        self._readers = {name: read for name, read in given.items() if callable(read)}
        self._fixed = tags_of_program({n: v for n, v in given.items() if n not in self._readers})

    async def __call__(self, scope: Mapping[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self._app(scope, receive, send)
        given = _for_one_run(self._fixed)
        for name, read in self._readers.items():
            given = _read_tag(name, read, scope).over(given)
        with _block(given):
            return await self._app(scope, receive, send)


def _read_tag(name: str, read: Callable[..., object], scope: Mapping[str, Any]) -> Tags:
    try:
        return tags_of_program({name: read(scope)})
    except Exception as error:
        warn_once(f"a request has no tag {name!r}, as reading it raised {type(error).__name__}.")
        return UNTAGGED
