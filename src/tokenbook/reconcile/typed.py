"""The bill of someone who has only the invoice's total."""

from tokenbook.config.settings import Account
from tokenbook.model.bills import Bill, BillLine
from tokenbook.model.errors import InputError
from tokenbook.model.periods import now_ms
from tokenbook.reconcile.currencies import USD, one_currency
from tokenbook.reconcile.entries import (
    Entry,
    bill_of,
    in_dollars,
    is_korean,
    rate_notes,
    span_ms,
    with_vat_apart,
)
from tokenbook.reconcile.hints import Hints
from tokenbook.reconcile.numbers import numeral


def typed_bill(account: Account, total: str, hints: Hints) -> Bill:
    span = span_ms(hints.period("A total has no dates"), account)
    typed = numeral(total)
    currency = one_currency({typed.currency} if typed.currency else set(), hints.currency) or USD
    amount = typed.value(hints.decimal or typed.mark_in(currency))
    if amount < 0:
        raise InputError(f"--total {total} is negative. Give what the invoice charges for usage.")
    entries = [Entry(BillLine(start_ms=span[0], end_ms=span[1], item="Invoice total"), amount)]
    notes = []
    if hints.vat == "included":
        entries, note = with_vat_apart(entries, account, currency, hints)
        notes.append(note)
    elif hints.vat is None:
        if currency != USD or is_korean(account, currency):
            raise InputError(
                f"Say whether {total} has VAT in it: pass --vat included or --vat excluded."
            )
        notes.append("The total is taken to hold no VAT. If it does, pass --vat included.")
    lines = list(in_dollars(entries, currency, hints))
    notes += rate_notes(currency, hints)
    return bill_of(account, "costs", "a typed total", span, lines, now_ms(), notes)
