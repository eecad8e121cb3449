"""Looks for keys in all that tokenbook writes. A test's key must have one of these shapes."""

import os
import re
from pathlib import Path

from tests.support.product import Product

# One pattern each, since a literal start makes a search many times faster.
_SHAPES = [
    re.compile(shape)
    for shape in (
        rb"tbk_[0-9a-f]{16,}",
        # SQLite puts nothing between fields, so only words such as task- and disk- are left out.
        rb"sk-(?<!task-)(?<![dr]isk-)(?<!\Wask-)[\w-]{6,}",
        rb"AIza[\w-]{4,}",
        rb"ya29\.[\w-]+",
        rb"up_[A-Za-z0-9]{20,}",
        rb"bedrock-key",
        rb"for-(openai|gemini|gateway)",
    )
]
_SIGNS_OF_A_HOME = {"ledger.db", "journal", "keys.json"}
# Tests write keys into these on purpose.
_USERS_OWN = {"tokenbook.toml"}


def in_bytes(data, place):
    found = filter(None, (shape.search(data) for shape in _SHAPES))
    return [f"{place} holds the key {key[0].decode()}" for key in found]


def in_folder(root):
    """Every file of every home folder under `root`, and every server's log."""
    found, homes = [], []
    for folder, folders, files in os.walk(root):
        if _SIGNS_OF_A_HOME.intersection(folders + files):
            homes.append(folder)
        is_in_home = any(Path(folder).is_relative_to(home) for home in homes[-3:])
        for name in files:
            is_ours = (is_in_home and name not in _USERS_OWN) or name.endswith(".log")
            if is_ours and os.access(file := Path(folder, name), os.R_OK) and file.is_file():
                found += in_bytes(file.read_bytes(), file)
    return found


def watch_commands(patch):
    """A list that gains each key which a command prints, or writes to a file that it is given."""
    found, run = [], Product.run

    def watched(product, *arguments, **options):
        new_files = [Path(a) for a in map(str, arguments) if os.path.isabs(a)]  # noqa: PTH117
        new_files = [file for file in new_files if not os.path.lexists(file)]
        done = run(product, *arguments, **options)
        place = f"`{arguments[:1]}` in {os.environ.get('PYTEST_CURRENT_TEST')}"
        # `keys create` shows its key, and `run` passes on what another program prints.
        shows_keys = arguments[:2] == ("keys", "create") or arguments[:1] == ("run",)
        printed = done.stderr + ("" if shows_keys else done.stdout)
        found.extend(in_bytes(printed.encode(errors="replace"), place))
        for file in filter(os.path.isfile, new_files):
            found.extend(in_bytes(file.read_bytes(), file))
        return done

    patch.setattr(Product, "run", watched)
    return found
