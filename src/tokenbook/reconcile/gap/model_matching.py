"""Lets the bill's and the replies' names for one model, or one kind of token, meet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from tokenbook.model.model_names import undated_name
from tokenbook.pricing.tariff import BILLED_AS
from tokenbook.providers.bills import BillLine
from tokenbook.providers.registry import PROVIDERS

# Where a bill has no line for a kind, it is inside this one.
_PART_OF = BILLED_AS | {
    "cache_write_1h": "cache_write",
    "cache_write_12h": "cache_write",
    "cache_write": "input",
    "cache_read": "input",
    "grounded_prompt": "web_search",
    "page_any_mode": "page",
    "page_enhanced": "page",
    "page_annotated": "page",
}
_NOT_A_NAME = re.compile(r"\b(input|output|cached?|tokens?|usage|api|pages?)\b|입력|출력|토큰")
# Two names are taken for one model if their totals are within a fiftieth of each other.
_CLOSE = 50


def wider_kinds(kind: str) -> Iterator[str]:
    """The kind itself, and then those that a bill may count it in."""
    yield kind
    if kind in _PART_OF:
        yield from wider_kinds(_PART_OF[kind])


class Outline(msgspec.Struct):
    """One side's figures for a model: its cost by the start of each period, and its count."""

    nanos: Counter[int] = msgspec.field(default_factory=Counter)
    quantity: int = 0


class Families:
    """A family is a model with its snapshots and aliases, however they are punctuated."""

    def __init__(self, aliases: Mapping[str, str], our_models: Iterable[str | None]) -> None:
        self._aliases = {name.lower(): model.lower() for name, model in aliases.items()}
        self._known: dict[str, str] = {}
        self._renamed: dict[str, str] = {}
        # The first spelling that was met of each family.
        self.spelling: dict[str, str] = {}
        self._ours = set(map(self.of, our_models))

    def of_line(self, line: BillLine) -> str | None:
        """A line that has no model may still be one of ours in words, such as `Solar Pro 4`."""
        if line.model:
            return self.of(line.model)
        family = self._family(_NOT_A_NAME.sub("", line.item.lower()).strip())
        return family if family in self._ours else None

    def of(self, model: str | None) -> str | None:
        if model is None:
            return None
        if model not in self._known:
            self._known[model] = self._family(model)
            self.spelling.setdefault(self._known[model], model)
        return self._renamed.get(self._known[model], self._known[model])

    def _family(self, model: str) -> str:
        name = model.lower().rpartition("models/")[2]
        name = self._aliases.get(name, name)
        provider, _, rest = name.partition("/")
        stem = undated_name(rest if rest and provider in PROVIDERS else name)
        return re.sub(r"-(preview|query|passage)$|[\W_]", "", stem)

    def pair_strangers(
        self, billed: Mapping[str | None, Outline], ours: Mapping[str | None, Outline]
    ) -> Iterator[tuple[str, str]]:
        """Join a model that only we name to one that only the bill does, if they look the same."""
        theirs = [family for family in billed if family and family not in ours]
        for family in [family for family in ours if family and family not in billed]:
            close = [other for other in theirs if _is_alike(ours[family], billed[other])]
            if len(close) == 1:
                theirs.remove(close[0])
                self._renamed[family] = close[0]
                yield self.spelling[family], self.spelling[close[0]]


def _is_alike(ours: Outline, theirs: Outline) -> bool:
    total, shared = ours.nanos.total(), (ours.nanos & theirs.nanos).total()
    counted = theirs.quantity
    return (
        abs(theirs.nanos.total() - total) * _CLOSE < total
        and 2 * shared > total  # Mostly on the same days.
        and (not counted or abs(counted - ours.quantity) * _CLOSE < ours.quantity)
    )
