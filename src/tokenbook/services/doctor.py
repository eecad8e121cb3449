"""Finds what keeps calls from being priced, and checks the ledger's integrity."""

import re
from collections import Counter
from itertools import chain

import msgspec

from tokenbook.config.prices import Rates
from tokenbook.ledger.journal import JOURNAL_FOLDER, UNREADABLE_FILE
from tokenbook.ledger.query import Filter, Query
from tokenbook.model.call import SUBSCRIPTION, Call
from tokenbook.pricing.tariff import BILLED_AS
from tokenbook.services.context import AppContext

# Calls by provider, API, status and cause.
_Tally = Counter[tuple[str, str, str, str]]
# The setting that prices a kind which has no setting of its own.
_SETTING_FOR = BILLED_AS | {"page_any_mode": "page"}
_PRUNED = "pruned while a rate was missing"
# The calls whose cost is not sure, and the subscription use whose worth is not.
_UNSURE = [
    Query(where=(Filter(status, ("estimated", "partial", "unknown")),))
    for status in ("cost_status", "list_status")
]


class MissingRates(msgspec.Struct):
    provider: str
    model: str
    calls: int = 0
    # The settings that its `[[prices]]` entry needs.
    kinds: set[str] = set()


class Cause(msgspec.Struct, frozen=True):
    provider: str
    api: str
    status: str
    note: str
    calls: int


class Findings(msgspec.Struct, frozen=True):
    unpriced: list[MissingRates]
    # Calls with unpriced lines that today's prices would fill in.
    repriceable: int
    usage: list[Cause]
    estimates: list[Cause]
    faults: list[str]
    notes: list[str]


def examine(books: AppContext) -> Findings:
    unpriced: dict[tuple[str, str], MissingRates] = {}
    repriceable = 0
    usage: _Tally = Counter()
    estimates: _Tally = Counter()
    for call in chain.from_iterable(map(books.store.calls, _UNSURE)):
        has_gaps = any(line.rate is None for line in call.charges)
        if call.usage_status != "final" and not call.writer:
            cause = "; ".join(filter(None, (call.error, _without_counts(call))))
            usage[call.provider, call.api, call.usage_status, cause] += call.weight
        elif call.cost_note and not (has_gaps and call.model):
            status = call.list_status or call.cost_status
            estimates[call.provider, call.api, status, call.cost_note] += call.weight
        if has_gaps and call.summarizes:
            estimates[call.provider, call.api, call.cost_status, _PRUNED] += call.weight
        elif has_gaps:
            now = books.prices.reprice(call)
            repriceable += _amount(now) != _amount(call)
            for model, kinds in missing_rates(now).items():
                entry = unpriced.setdefault(
                    (call.provider, model), MissingRates(call.provider, model)
                )
                entry.calls += 1
                entry.kinds.update(kinds)

    def ranked(found: _Tally) -> list[Cause]:
        return [Cause(*cause, calls) for cause, calls in found.most_common()]

    faults = books.store.faults()
    unreadable = books.home / JOURNAL_FOLDER / UNREADABLE_FILE
    if unreadable.exists():
        faults.append(f"Journal lines that could not be read are in {unreadable}.")
    return Findings(
        sorted(unpriced.values(), key=lambda entry: -entry.calls),
        repriceable,
        ranked(usage),
        ranked(estimates),
        faults,
        list(filter(None, [books.prices.catalog.age_warning])),
    )


def missing_rates(call: Call) -> dict[str, set[str]]:
    """By model, the settings of a `[[prices]]` entry that would price the rest of the call."""
    missing: dict[str, set[str]] = {}
    for line in call.charges:
        if line.rate is None and line.model and (setting := _setting(line.kind)):
            missing.setdefault(line.model, set()).add(setting)
    return missing


def _amount(call: Call) -> int | None:
    return call.list_nanos if call.billing == SUBSCRIPTION else call.cost_nanos


def _setting(kind: str) -> str | None:
    name = kind if kind in Rates.__struct_fields__ else _SETTING_FOR.get(kind)
    return name if name in Rates.__struct_fields__ else None


def _without_counts(call: Call) -> str | None:
    """Notes that differ only in their counts have one cause. A failure's note gives its status."""
    note = call.usage_note
    return note if not note or (call.status or 0) >= 300 else re.sub(r"\b\d+\b", "N", note)
