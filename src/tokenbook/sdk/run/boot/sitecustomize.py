"""Python runs this at start-up under `tokenbook run`, which puts its folder on PYTHONPATH.

It is read by whichever Python the command starts, so it keeps to old syntax and imports little.
"""

import json
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class _Lender:
    """Finds tokenbook, and what its tracker needs, for a Python that has none of its own."""

    def __init__(self, folders: "dict[str, str]") -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def _run_the_hidden_one() -> None:
    """This file hides any sitecustomize that the Python has."""
    ours, folder = sys.modules.pop(__name__), str(Path(__file__).parent)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if find_spec(__name__):
        import_module(__name__)
    else:
        sys.modules[__name__] = ours


def _track(run: "dict[str, Any]") -> None:
    try:
        if not find_spec("tokenbook"):
            if sys.implementation.cache_tag != run["python"]:
                raise ImportError("tokenbook is not installed for it")
            sys.meta_path.append(_Lender(run["packages"]))
        # Not by keyword, as a tag may have the name of one of track()'s own.
        switch = import_module("tokenbook.sdk.instrument")
        tags = import_module("tokenbook.metering.tags").tags_from(run["tags"])
        switch.track_into(switch.server_in_use(), tags)
    except Exception as error:
        # Said once, in the summary: many a command starts Pythons that make no calls.
        if Path(run["untracked"]).exists():
            with Path(run["untracked"]).open("a", encoding="utf-8") as file:
                file.write(f"{sys.executable} ({error})\n")


try:
    _run_the_hidden_one()
finally:
    if "TOKENBOOK_RUN" in os.environ:
        _track(json.loads(os.environ["TOKENBOOK_RUN"]))
