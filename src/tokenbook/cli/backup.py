"""`tokenbook backup`"""

from pathlib import Path
from typing import Annotated

import typer

from tokenbook.config.home import HOME_VARIABLE, default_home
from tokenbook.render.tables import format_amounts

_PATH_HELP = "A new folder, for all that a restore needs; or NAME.db, for the ledger alone."


def backup(path: Annotated[Path, typer.Argument(metavar="PATH", help=_PATH_HELP)]) -> None:
    """Copy the ledger while it is in use, and check the copy."""
    from tokenbook.services.backup import back_up

    total = back_up(default_home(), path)
    calls, cost = total.totals.calls, format_amounts([total.cost_nanos])[0]
    print(
        f"Backed up to {path}, and checked: {calls:,} call{'s' * (calls != 1)} "
        f"({cost}; {calls - total.totals.priced:,} not priced)."
    )
    if path.is_dir():
        print(f"To restore it, stop tokenbook and make a copy of that folder its {HOME_VARIABLE}.")
    else:
        print(
            f"It has no settings or keys. To restore it, copy it to ledger.db in an empty folder, "
            f"and make that the {HOME_VARIABLE}."
        )
