"""The public JSON of `tokenbook reconcile`.

The text report and the Bills page read the `Reconciliation` itself, because they need details that
are not public, such as how much of each row is rounding.
"""

from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal

import msgspec

from tokenbook.model.money import optional_usd, usd
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.account import AccountOutcome
from tokenbook.reconcile.gap.result import GapCause, GapRow, Reconciliation


class CauseSummary(msgspec.Struct, frozen=True):
    """The part of a gap that has one cause."""

    cause: GapCause
    usd: Decimal
    inferred: bool


class RowSummary(msgspec.Struct, frozen=True):
    """One heading of the bill in one period. See `GapRow`."""

    day: date
    last_day: date
    category: str
    item: str | None
    model: str | None
    kind: str | None
    tier: str | None
    billed_quantity: int | None
    ledger_quantity: int | None
    billed_usd: Decimal | None
    ledger_usd: Decimal
    gap_usd: Decimal
    ledger_rate: Decimal | None
    implied_rate: Decimal | None
    causes: list[CauseSummary]


class UncoveredSummary(msgspec.Struct, frozen=True):
    """Days that no bill covers."""

    since: date
    until: date
    ledger_usd: Decimal


class AccountSummary(msgspec.Struct, frozen=True):
    """One account's reconciliation. Without a bill, `ledger_usd` covers all the days."""

    provider: str
    account: str
    since: date
    until: date
    timezone: str
    sources: list[str]
    billed_usd: Decimal | None
    ledger_usd: Decimal
    gap_usd: Decimal | None
    causes: list[CauseSummary]
    rounding_usd: Decimal
    straddling_usd: Decimal
    disputed_usd: Decimal
    tolerance_usd: Decimal
    within_tolerance: bool
    incomplete_calls: int
    uncovered: list[UncoveredSummary]
    price_lines: list[str]
    notes: list[str]
    rows: list[RowSummary]


class FetchedAccountSummary(AccountSummary, frozen=True):
    """An account among several, with the reason why its bill could not be fetched."""

    error: str | None
    no_source: str | None


class AllAccountsSummary(msgspec.Struct, frozen=True):
    """Every account's reconciliation, and their totals."""

    ledger_usd: Decimal
    uncovered_usd: Decimal
    billed_usd: Decimal | None
    gap_usd: Decimal | None
    providers: list[FetchedAccountSummary]


def summarize_account(result: Reconciliation) -> AccountSummary:
    has_bill = bool(result.sources)
    return AccountSummary(
        result.provider,
        result.account,
        result.since,
        result.until,
        str(billing_zone(result.provider)),
        result.sources,
        usd(result.billed_nanos) if has_bill else None,
        usd(result.ledger_nanos if has_bill else result.uncovered_nanos),
        usd(result.gap_nanos) if has_bill else None,
        _causes(result.causes, result.inferred) if has_bill else [],
        usd(result.rounding_nanos),
        usd(result.straddling_nanos),
        usd(result.disputed_nanos),
        usd(result.tolerated_nanos),
        result.is_within_tolerance,
        result.incomplete_calls,
        [UncoveredSummary(d.since, d.until, usd(d.ledger_nanos)) for d in result.uncovered],
        result.price_lines,
        result.notes,
        [_row(row) for row in result.rows],
    )


def summarize_all_accounts(outcomes: Sequence[AccountOutcome]) -> AllAccountsSummary:
    results = [outcome.reconciliation for outcome in outcomes]
    billed = [result for result in results if result.sources]
    uncovered = sum(result.uncovered_nanos for result in results)
    accounts = [
        FetchedAccountSummary(
            **msgspec.structs.asdict(summarize_account(outcome.reconciliation)),
            error=outcome.failure,
            no_source=outcome.no_source,
        )
        for outcome in outcomes
    ]
    return AllAccountsSummary(
        usd(sum(result.ledger_nanos for result in results) + uncovered),
        usd(uncovered),
        usd(sum(result.billed_nanos for result in billed)) if billed else None,
        usd(sum(result.gap_nanos for result in billed)) if billed else None,
        accounts,
    )


def _row(row: GapRow) -> RowSummary:
    heading = row.since, row.until, row.category, row.item, row.model, row.kind, row.tier
    amounts = optional_usd(row.billed_nanos), usd(row.ledger_nanos), usd(row.gap_nanos)
    figures = row.billed_quantity, row.ledger_quantity, *amounts, row.ledger_rate, row.implied_rate
    return RowSummary(*heading, *figures, causes=_causes(row.causes, row.inferred))


def _causes(amounts: Mapping[GapCause, int], inferred: set[GapCause]) -> list[CauseSummary]:
    return [CauseSummary(cause, usd(nanos), cause in inferred) for cause, nanos in amounts.items()]
