"""Finds out why calls are not priced, and checks the ledger's integrity."""

import msgspec

from tokenbook.ledger.journal import JOURNAL_FOLDER, UNREADABLE_FILE
from tokenbook.ledger.reader import ROLLUP_MISMATCH
from tokenbook.reports.prices import PricingProblems, find_pricing_problems
from tokenbook.services.context import AppContext


class Diagnosis(PricingProblems, frozen=True):
    """The problems with pricing, and any integrity faults in the ledger."""

    faults: list[str]
    notes: list[str]

    @property
    def is_repairable(self) -> bool:
        return any(ROLLUP_MISMATCH in fault for fault in self.faults)


def diagnose(context: AppContext, repair: bool = False) -> Diagnosis:
    """Check the ledger. With `repair`, rebuild its stored totals from its calls first."""
    if repair:
        context.store.repair()
    problems = find_pricing_problems(context.store, context.prices)
    faults = context.store.faults()
    unreadable = context.home / JOURNAL_FOLDER / UNREADABLE_FILE
    if unreadable.exists():
        faults.append(f"Journal lines that could not be read are in {unreadable}.")
    notes = list(filter(None, [context.prices.catalog.age_warning]))
    return Diagnosis(**msgspec.structs.asdict(problems), faults=faults, notes=notes)
