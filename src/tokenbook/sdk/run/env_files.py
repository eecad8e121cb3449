"""Base URLs that a program may load from a `.env` file.

Loaders let the environment win. So setting such a variable would send a gateway's key to the
provider, and taking the file's value would do the reverse for a program that does not load it.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tokenbook.providers.base_urls import BASE_URL_VARIABLES

_NAMES = "|".join(v.name for v in BASE_URL_VARIABLES if v.path is not None)
_SETTING = re.compile(rf"^[^\w#\n]*(?:export +)?({_NAMES})[ \t]*[=:][ \t\"']*\w", re.I | re.M)
_NEVER_LOADED = (".example", ".sample", ".template", ".dist")


def set_by_env_files(command: Sequence[str]) -> dict[str, Path]:
    """Each such variable that is not set now, and its file."""
    found = {}
    for file in _candidates(command):
        with suppress(OSError):
            for name in _SETTING.findall(file.read_text("utf-8", errors="replace")):
                if not os.environ.get(name.upper()):
                    found[name.upper()] = file
    return found


def _candidates(command: Sequence[str]) -> list[Path]:
    """Loaders look in the working folder or the script's, and in those above, or are told."""
    words = (word.rpartition("=")[2] for word in command)
    # Not Path.is_file, which raises for a word that is too long to be a name.
    named = [Path(word).absolute() for word in words if os.path.isfile(word)]  # noqa: PTH113
    folders = {Path.cwd(), *Path.cwd().parents, *(up for file in named for up in file.parents)}
    files = [file for folder in sorted(folders) for file in folder.glob(".env*")]
    files += [file for file in named if file.suffix.lower() == ".env"]
    return [file for file in files if file.suffix not in _NEVER_LOADED and file.is_file()]
