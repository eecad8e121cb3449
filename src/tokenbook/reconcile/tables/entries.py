"""Amounts as a file or a person gives them, and the bill that they make."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError
from tokenbook.model.periods import HOUR_MS, day_start_ms
from tokenbook.providers.bills import Bill, BillLine, billing_zone, first_unfinished_ms
from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.reconcile.currencies import USD, minor_places, nanos_of, round_half_up, units_per_usd
from tokenbook.reconcile.hints import BillHints, Days
from tokenbook.reconcile.providers.google_export import LAG_MS

_KOREAN_VAT_PERCENT = Decimal(10)
# How long usage may take to reach a console.
_USUAL_LAG_MS = 12 * HOUR_MS


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A line whose amounts are still in the bill's own currency."""

    line: BillLine
    amount: Decimal | None = None
    list_amount: Decimal | None = None


def span_ms(days: Days, account: Account) -> tuple[int, int]:
    zone = billing_zone(account.provider.name)
    return day_start_ms(days[0], zone), day_start_ms(days[1], zone)


def is_korean(account: Account, currency: str) -> bool:
    return currency == "KRW" or account.provider.name == "upstage"


def with_vat_apart(
    entries: Sequence[Entry], account: Account, currency: str, hints: BillHints
) -> tuple[list[Entry], str]:
    """Amounts that include VAT as amounts and tax, with the same sum; and a note that says so."""
    percent = hints.vat_percent
    if percent is None and not is_korean(account, currency):
        raise InputError("The amounts include VAT. Pass its rate, as in --vat-percent 10.")
    percent = _KOREAN_VAT_PERCENT if percent is None else percent
    share = Fraction(percent) / (100 + Fraction(percent))
    apart, gross, taxed = [], Fraction(0), Decimal(0)
    for entry in entries:
        amount, line = entry.amount or Decimal(0), entry.line
        # Rounding the running sum keeps the whole tax right, however many lines share it.
        gross += Fraction(amount)
        places = max(minor_places(currency), -int(amount.as_tuple().exponent))
        tax = round_half_up(gross * share, places) - taxed
        taxed += tax
        vat = BillLine(start_ms=line.start_ms, end_ms=line.end_ms, item="VAT", category="tax")
        apart += [Entry(line, amount - tax), Entry(replace(vat, project=line.project), tax)]
    return apart, f"VAT of {percent}% was taken out of the amounts, and is shown as tax."


def in_dollars(entries: Iterable[Entry], currency: str, hints: BillHints) -> Iterator[BillLine]:
    per_usd = units_per_usd(currency, hints.rate)
    for entry in entries:
        line = entry.line
        if entry.amount is not None:
            line = replace(line, cost_nanos=nanos_of(entry.amount, per_usd))
            if currency != USD:
                line = replace(line, currency=currency, amount=entry.amount)
        if entry.list_amount is not None:
            line = replace(line, list_nanos=nanos_of(entry.list_amount, per_usd))
        yield line


def rate_notes(currency: str, hints: BillHints) -> list[str]:
    return [] if currency == USD else [f"Converted at {hints.rate:,f} {currency} to the dollar."]


def bill_of(
    account: Account,
    holds: Literal["costs", "counts"],
    source: str,
    span: tuple[int, int],
    lines: Iterable[BillLine],
    obtained_ms: int,
    notes: Iterable[str],
) -> Bill:
    provider = account.provider.name
    settled_ms = obtained_ms - (LAG_MS if provider in GOOGLE_HOSTS else _USUAL_LAG_MS)
    return Bill(
        provider=provider,
        account=account.name,
        holds=holds,
        source=source,
        start_ms=span[0],
        end_ms=span[1],
        lines=tuple(lines),
        obtained_ms=obtained_ms,
        open_from_ms=first_unfinished_ms(provider, settled_ms, *span),
        notes=tuple(notes),
    )
