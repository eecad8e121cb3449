"""What to tell someone who has no calls to look at."""

import os
import shutil
import sys
from pathlib import Path

from tokenbook.core.home import default_home
from tokenbook.ledger.query import Query
from tokenbook.ledger.store import Store

DEFAULT_PORT = 4100


def command() -> str:
    """How to run tokenbook from here. After `make`, it is not on the PATH."""
    program = Path(sys.argv[0])
    return (
        os.path.relpath(program)
        if program.stem == "tokenbook" and not shutil.which("tokenbook") and os.name != "nt"
        else "tokenbook"
    )


def base_urls(proxy_url: str) -> str:
    return (
        f"  OpenAI     OPENAI_BASE_URL={proxy_url}/openai/v1\n"
        f"  Anthropic  ANTHROPIC_BASE_URL={proxy_url}/anthropic\n"
        f"  Gemini     GOOGLE_GEMINI_BASE_URL={proxy_url}/gemini\n"
        f'  Upstage    base_url="{proxy_url}/upstage/v1"'
    )


def print_no_calls(store: Store) -> None:
    if store.totals(Query()):
        print("No call matches. Leave out --since, --until or --where to see more.")
        return
    print(
        f"The ledger in {default_home()} is empty.\n\n"
        "To record a first call, start your program with `tokenbook run -- COMMAND`, or put\n"
        "`import tokenbook; tokenbook.track()` in it.\n"
        "Or run `tokenbook serve`, and give it one of these:\n\n"
        f"{base_urls(f'http://127.0.0.1:{DEFAULT_PORT}')}\n\n"
        "Your API key stays as it is. `tokenbook demo` shows reports on made-up calls."
    )
