"""Methods of other libraries that are wrapped, and can be put back."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

Method = Callable[..., Any]


class Patches:
    def __init__(self, home: Path) -> None:
        # Where calls are booked. None once undone: a wrapper that another library has wrapped in
        # turn has to stay, and does nothing then.
        self.home: Path | None = home
        self._made: dict[tuple[type, str], tuple[Method | None, Method]] = {}

    def wrap(self, owner: type, name: str, around: Callable[[Method], Method]) -> None:
        if (owner, name) in self._made:  # Two names can be one module.
            return
        original = getattr(owner, name)
        wrapper = wraps(original)(around(original))
        self._made[owner, name] = vars(owner).get(name), wrapper
        setattr(owner, name, wrapper)

    def undo(self) -> None:
        self.home = None
        for (owner, name), (own_original, wrapper) in self._made.items():
            if vars(owner).get(name) is not wrapper:
                continue
            if own_original:
                setattr(owner, name, own_original)
            else:
                delattr(owner, name)
