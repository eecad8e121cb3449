"""Lays out tables for the terminal, and formats their cells."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import lru_cache

import msgspec
from rich.cells import cell_len, set_cell_size

from tokenbook.model.money import to_nanos

UNKNOWN_CELL = "-"
BAR_WIDTH = 12
_MAX_PLACES = 6
_COLUMN_GAP = "  "
_MIN_TEXT_WIDTH = 12
_PROSE_WIDTH = 100
_PRINTABLE_ASCII = bytes(range(32, 127))
# These change the width of the character beside them.
_JOINS = re.compile("[\u200d\ufe0f]")
_EIGHTHS = " ▏▎▍▌▋▊▉"


class TextColumn(msgspec.Struct):
    """A column of a terminal table, with its cells already formatted."""

    title: str
    cells: list[str]
    numeric: bool = True
    # In a narrow terminal, the column with the highest value is dropped first. 0 is never dropped.
    expendable: int = 0
    # Whether its text may be truncated to fit.
    shrinks: bool = False


def printable(text: object) -> str:
    """Escape control characters, so that users' text cannot control the terminal."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def wrap(sentences: Iterable[str], width: int | None, indent: str = "") -> str:
    """Begin each sentence on a new line, and indent the rest of it."""
    width = min(width or _PROSE_WIDTH, _PROSE_WIDTH)
    wrapper = textwrap.TextWrapper(width, indent, indent + "  ", break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(sentence)) for sentence in sentences)


def format_count(number: int | None) -> str:
    return UNKNOWN_CELL if number is None else f"{number:,}"


def format_short_count(number: int | None) -> str:
    for size, letter in ((10**9, "B"), (10**6, "M")):
        if number is not None and number >= size:
            return f"{number / size:,.2f}{letter}"
    return format_count(number)


def format_duration(ms: int | None) -> str:
    if ms is None:
        return UNKNOWN_CELL
    return f"{ms} ms" if ms < 1000 else f"{ms / 1000:,.1f} s"


def format_amounts(column: Sequence[int | None]) -> list[str]:
    """Format nano-dollars with enough places for the smallest. No cost is shown as $0."""
    smallest = min((abs(nanos) for nanos in column if nanos), default=10**9)
    places = min(max(11 - len(str(smallest)), 2), _MAX_PLACES)
    step, steps_per_usd = 10 ** (9 - places), 10**places

    def amount(nanos: int) -> str:
        steps = (abs(nanos) + step // 2) // step  # Half is rounded away from zero.
        if nanos and not steps:
            return f"<$0.{1:0{places}}"
        dollars, fraction = divmod(steps, steps_per_usd)
        return f"${'-' * (nanos < 0)}{dollars:,}.{str(fraction).zfill(places)}"

    texts = {nanos: "unknown" if nanos is None else amount(nanos) for nanos in set(column)}
    return list(map(texts.__getitem__, column))


def format_usd_amounts(column: Sequence[Decimal | None]) -> list[str]:
    """Format a result's dollar amounts in the same way as `format_amounts`."""
    return format_amounts([None if amount is None else to_nanos(amount) for amount in column])


def format_dollars(amount: Decimal) -> str:
    return format_usd_amounts([amount])[0]


def certainty_sign(lower_bound: object, estimated: object) -> str:
    """Return the sign that follows an amount that is not exact."""
    return "+" if lower_bound else "~" if estimated else " "


def bars(values: Sequence[int]) -> list[str]:
    greatest = max(values, default=0) or 1
    eighths = [max(value * BAR_WIDTH * 8 // greatest, value > 0) for value in values]
    return [("█" * (length // 8) + _EIGHTHS[length % 8]).rstrip() for length in eighths]


def terminal_width() -> int | None:
    """Return None for piped output, which is never narrowed."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def amount_column(title: str, amounts: Sequence[Decimal | None], unit: str = "usd") -> TextColumn:
    """Build a column of amounts that may be negative, in dollars or in a unit that is counted."""
    if unit != "usd":
        return TextColumn(title, [UNKNOWN_CELL if n is None else f"{n:,f}" for n in amounts])
    texts = (text.replace("unknown", UNKNOWN_CELL) for text in format_usd_amounts(amounts))
    return TextColumn(title, [text.replace("$-", "-$") for text in texts])


def print_table(columns: Iterable[TextColumn], has_total: bool = False) -> None:
    print(table_text(columns, has_total, terminal_width()))


def table_text(columns: Iterable[TextColumn], has_total: bool, max_width: int | None) -> str:
    """With `has_total`, a rule is drawn above the last row."""
    sized = [_Sized.of(column) for column in columns]
    if max_width:
        sized = _fit(sized, max_width)
    texts = [each.padded() for each in sized]
    lines = [_COLUMN_GAP.join(row).rstrip() for row in zip(*texts, strict=True)]
    rule = _COLUMN_GAP.join("-" * each.width for each in sized if each.column.title)
    if has_total:
        lines.insert(-1, rule)
    lines.insert(1, rule)
    return "\n".join(lines)


class _Sized(msgspec.Struct, eq=False):
    """A column's title and cells, the width of each, and the width that the column gets."""

    column: TextColumn
    texts: list[str]
    widths: list[int]
    width: int

    @classmethod
    def of(cls, column: TextColumn) -> "_Sized":
        texts = [column.title, *column.cells]
        widths = list(map(len if "".join(texts).isascii() else _width, texts))
        return cls(column, texts, widths, max(widths))

    def padded(self) -> list[str]:
        width, justify = self.width, str.rjust if self.column.numeric else str.ljust
        return [
            justify(text, width - own + len(text))
            if own <= width
            else set_cell_size(text, width - 1) + "…"
            for text, own in zip(self.texts, self.widths, strict=True)
        ]


def _fit(sized: list[_Sized], max_width: int) -> list[_Sized]:
    gap = len(_COLUMN_GAP)
    while (excess := sum(each.width + gap for each in sized) - gap - max_width) > 0:
        droppable = max(sized, key=lambda each: each.column.expendable)
        widest = max(sized, key=lambda each: each.width * each.column.shrinks)
        width = widest.width
        can_shrink = widest.column.shrinks and width > _MIN_TEXT_WIDTH
        if droppable.column.expendable and not (can_shrink and width > max_width // 3):
            sized.remove(droppable)
        elif can_shrink:
            widest.width = max(width - excess, width * 3 // 4, _MIN_TEXT_WIDTH)
        else:
            break
    return sized


def _width(text: str) -> int:
    """Rich measures slowly, so it is given only what is not ASCII, which is often the same."""
    if text.isascii():
        return len(text)
    if _JOINS.search(text):
        return cell_len(text)
    others = text.encode(errors="surrogatepass").translate(None, _PRINTABLE_ASCII)
    return len(text) + _extra_width(others)


@lru_cache(4096)
def _extra_width(encoded: bytes) -> int:
    text = encoded.decode(errors="surrogatepass")
    return cell_len(text) - len(text)
