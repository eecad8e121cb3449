"""Strips the snapshot date from a model's name."""

import re
from functools import lru_cache

_SNAPSHOT_SUFFIX = re.compile(
    r"""(?:
        [-@] (?: \d{4}-\d\d-\d\d | \d{8} | \d{6} | \d\d-\d\d | \d\d-\d{4} | 0\d{2,3} | latest )
        | -\d+\.\d+\.\d+
    )$""",
    re.VERBOSE,
)


@lru_cache(maxsize=1024)
def undated_name(name: str) -> str:
    return _SNAPSHOT_SUFFIX.sub("", name)


def name_variants(name: str) -> list[str]:
    """The name, and then the name without its snapshot suffix if it has one."""
    return list(dict.fromkeys((name, undated_name(name))))
