"""What a call has become, after the levers so far."""

from collections.abc import Callable

import msgspec

from tokenbook.model.usage import is_token_kind
from tokenbook.reports.savings.calls import AnalyzedCall, decode_charges
from tokenbook.reports.savings.rates import ModelRates, RateLookup
from tokenbook.reports.savings.result import Certainty

Counts = dict[str, int]
WRITE_KINDS = ("cache_write", "cache_write_1h", "cache_write_12h")
_CACHE_KINDS = ("cache_read", *WRITE_KINDS)


class Scenario(msgspec.Struct, frozen=True, gc=False):
    sheet: ModelRates
    # By kind of charge.
    counts: Counts
    context_tokens: int
    nanos: int

    def changed(self, counts: Counts) -> "Scenario | None":
        return price_scenario(self.sheet, counts, self.context_tokens)

    def moved_to(self, sheet: ModelRates) -> "Scenario | None":
        return price_scenario(sheet, _cacheable(self.counts, sheet), self.context_tokens)

    def with_shorter_prompt(self, fewer: int) -> "Scenario | None":
        """The cheapest tokens go first, so that the saving is not overstated."""
        counts, left = dict(self.counts), fewer
        for kind in ("cache_read", "input", *WRITE_KINDS):
            if taken := min(counts.get(kind, 0), left):
                counts[kind] -= taken
                left -= taken
        if left:
            return None
        return price_scenario(
            self.sheet, _cacheable(counts, self.sheet), self.context_tokens - fewer
        )

    def with_shorter_output(self, fewer: int) -> "Scenario | None":
        left = self.counts.get("output", 0) - fewer
        return self.changed(self.counts | {"output": left}) if left >= 0 else None


class SavingRule(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    title: str
    certainty: Certainty
    # What to do about a source, given its provider, model and detail.
    next_step: Callable[[str, str, str | None], str]
    assumptions: tuple[str, ...]
    # The field that a source's detail is a value of, if it is one that can be filtered by.
    detail_field: str | None = None


class ChangeRule(SavingRule, frozen=True, kw_only=True):
    """A lever that makes a call another one. `apply` gives None where it does not."""

    apply: Callable[[AnalyzedCall, Scenario], Scenario | None]
    detail: Callable[[Scenario], str] | None = None


class WasteRule(SavingRule, frozen=True, kw_only=True):
    """A lever that saves all that is left of a call."""

    applies: Callable[[AnalyzedCall], bool]


def price_scenario(sheet: ModelRates, counts: Counts, context_tokens: int) -> Scenario | None:
    nanos = sheet.price(counts, context_tokens)
    return None if nanos is None else Scenario(sheet, counts, context_tokens, nanos)


def recorded_scenario(call: AnalyzedCall, sheets: RateLookup) -> Scenario | None:
    """None unless the price book gives the very cost that is on record."""
    lines = decode_charges(call.charges)
    model, context = lines[0].model, lines[0].context_tokens
    counts: Counts = {}
    for line in lines:
        if line.model != model or (line.context_tokens != context and is_token_kind(line.kind)):
            return None
        counts[line.kind] = counts.get(line.kind, 0) + line.quantity
    plan = price_scenario(sheets.of(call, model), counts, context)
    return plan if plan and plan.nanos == call.cost_nanos else None


def as_plain_input(counts: Counts, kinds: str | tuple[str, ...]) -> Counts:
    """The same tokens, with those whose kind begins so sent without the cache."""
    plain: Counts = {}
    for kind, quantity in counts.items():
        name = kind
        if kind.startswith(kinds):
            name = "input" if kind in WRITE_KINDS else kind.replace("cache_read", "input")
        plain[name] = plain.get(name, 0) + quantity
    return plain


def _cacheable(counts: Counts, sheet: ModelRates) -> Counts:
    cached = sum([counts.get(kind, 0) for kind in _CACHE_KINDS])
    rule = sheet.cache_rule
    return as_plain_input(counts, "cache_") if rule and 0 < cached < rule.min_tokens else counts
