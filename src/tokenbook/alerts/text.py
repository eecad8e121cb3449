"""How alerts put things, and what makes their text safe to send."""

import re
from collections.abc import Sequence
from decimal import Decimal

from tokenbook.ledger.query import Totals
from tokenbook.model.money import usd

# These two keep a message within Discord's 2,000 characters, the least of the usual services.
_LONGEST_NAME = 64
MOST_LISTED = 5

# Chat services read markup even in what is sent as plain text, and each has its own escapes.
# A character that only looks like the real one means nothing to any of them.
_FULL_WIDTH_OFFSET = 0xFEE0
_ACTIVE = re.compile(
    r"""
    [@<>&*`~|\#\[\]\\{}]
    | (?<![^\W_])_ | _(?![^\W_])     # Inside a word it starts no emphasis.
    | :(?=[^\s\d]) | :(?=\d+:)       # A link's scheme, or an emoji.
    | (?<!\w)/                       # A bot's command.
    | \.(?=[^\W\d_]{2}) | \.(?=\d+\.\d+\.\d)  # A host, which becomes a link unasked.
    """,
    re.VERBOSE,
)
_ONE_DOT_LEADER = "\u2024"


def neutralize_markup(text: str) -> str:
    """With nothing that could ping, link or format."""
    return _ACTIVE.sub(
        lambda found: (
            _ONE_DOT_LEADER if found[0] == "." else chr(ord(found[0]) + _FULL_WIDTH_OFFSET)
        ),
        text,
    )


def quoted(value: object) -> str:
    """Users' text on one short line, with what cannot be printed spelled out."""
    if value is None or value == "":
        return "(none)"
    text = repr(str(value))
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 2]}…{text[0]}"


def format_usd(nanos: int) -> str:
    """In cents; or, below one, to two digits."""
    places = 2 if not nanos or abs(nanos) >= 10**7 else min(11 - len(str(abs(nanos))), 9)
    return f"{'-' * (nanos < 0)}${usd(abs(nanos)).quantize(Decimal(1).scaleb(-places)):,f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(lines: Sequence[str], total: int | None = None) -> list[str]:
    """The first few, and how many more there are of `total`."""
    more = (len(lines) if total is None else total) - MOST_LISTED
    return [*lines[:MOST_LISTED], *([f"And {more:,} more."] if more > 0 else [])]


def doubts(calls: int) -> list[str]:
    return [f"Calls that are not fully priced: {calls:,}."] if calls else []


def not_priced(totals: Totals) -> int:
    return totals.calls - totals.priced
