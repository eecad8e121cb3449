"""Strips the snapshot date from a model's name."""

import re
from collections.abc import Iterator
from functools import lru_cache

_SNAPSHOT_SUFFIX = re.compile(
    r"""(?:
        [-@] (?: \d{4}-\d\d-\d\d | \d{8} | \d{6} | \d\d-\d\d | \d\d-\d{4} | 0\d{2,3} | latest )
        | -\d+\.\d+\.\d+
    )$""",
    re.VERBOSE,
)


def name_variants(name: str) -> Iterator[str]:
    """Yield the name, and then the name without its snapshot suffix if it has one."""
    yield name
    stem = _SNAPSHOT_SUFFIX.sub("", name)
    if stem != name:
        yield stem


@lru_cache(maxsize=1024)
def undated_name(name: str) -> str:
    return list(name_variants(name))[-1]
