"""What to tell someone who has no calls to look at."""

import os
import shutil
import sys
from pathlib import Path

from tokenbook.config.home import DEFAULT_PROXY_URL, default_home
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store
from tokenbook.providers.registry import setup_lines


def command() -> str:
    """How to run tokenbook from here. After `make`, it is not on the PATH."""
    program = Path(sys.argv[0])
    return (
        os.path.relpath(program)
        if program.stem == "tokenbook" and not shutil.which("tokenbook") and os.name != "nt"
        else "tokenbook"
    )


def base_urls(proxy_url: str) -> str:
    return "\n".join(f"  {sdk:<11}{line}" for sdk, line in setup_lines(proxy_url).items())


def print_no_calls(store: Store) -> None:
    if store.totals(Query()):
        print("No call matches. Leave out --since, --until or --where to see more.")
        return
    print(
        f"The ledger in {default_home()} is empty.\n\n"
        "To record a first call, start your program with `tokenbook run -- COMMAND`, or put\n"
        "`import tokenbook; tokenbook.track()` in it.\n"
        "Or run `tokenbook serve`, and give it one of these:\n\n"
        f"{base_urls(DEFAULT_PROXY_URL)}\n\n"
        "Your API key stays as it is. `tokenbook demo` shows reports on made-up calls."
    )
