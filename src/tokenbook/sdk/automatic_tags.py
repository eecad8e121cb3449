"""The tags that a Python program's calls get by themselves, beneath the program's own."""

import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache

from tokenbook.metering.tags import MAX_TAG_LENGTH, UNTAGGED, Tags, parse_tags
from tokenbook.sdk.code_location import calling_code

Names = tuple[tuple[str, object], ...]

# Each returns the `agent`, `node` or `tool` that a framework is running, and a later one wins.
# `hooks/agent_frameworks.py` adds them when the program imports the framework.
framework_readers: list[Callable[[], Names]] = []
# Those that `tokenbook run` adds. They are set as the process starts.
run_tags: list[tuple[str, str]] = []
# The template of the web route that is being served. `hooks/web_frameworks.py` sets it, or adds a
# reader for a framework that keeps the current request itself.
running_route: ContextVar[str | None] = ContextVar("tokenbook_route", default=None)
route_readers: dict[str, Callable[[], str | None]] = {}

_TEST_VARIABLE = "PYTEST_CURRENT_TEST"
_is_started_by_a_test = _TEST_VARIABLE in os.environ


def current_route() -> str | None:
    for read in tuple(route_readers.values()) if route_readers else ():
        if route := read():
            return route
    return running_route.get()


def with_automatic_tags(tags: Tags) -> Tags:
    """Add the automatic tags that `tags` does not set, as far as the limit on tags allows."""
    try:
        location = calling_code()
        names: Names = ()
        for read in framework_readers:
            names += read()
        may_be_test = _is_started_by_a_test or "_pytest" in sys.modules
        test = os.environ.get(_TEST_VARIABLE) if may_be_test else None
        automatic = _parse(location.text if location else None, current_route(), names, test)
    except Exception:  # A call must be metered even if it cannot be attributed.
        return tags
    return automatic if tags is UNTAGGED else tags.filled_from(automatic)


@lru_cache(maxsize=1024)
def _parse(code: str | None, route: str | None, names: Names, test: str | None) -> Tags:
    values = *run_tags, ("code", code), ("route", route), *names, ("test", test and _name_of(test))
    return parse_tags({k: v[:MAX_TAG_LENGTH] for k, v in values if v and isinstance(v, str)})


def _name_of(test: str) -> str:
    """Reduce `path::name[parameters]@xdist_group (phase)`. The parameters are often prompts."""
    path, separator, name = test.rpartition(" (")[0].partition("::")
    return path + separator + name.partition("[")[0].partition("@")[0]
