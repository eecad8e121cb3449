"""Prices in words, and the settings lines that add one."""

import json
from decimal import Decimal

from tokenbook.model.usage import unit_of
from tokenbook.render.tables import printable
from tokenbook.reports.price_list import ListedPrice
from tokenbook.services.doctor import MissingRates

MAIN_KINDS = ("input", "cache_read", "cache_write", "output")


def rate_text(rate: Decimal | None) -> str:
    return "" if rate is None else f"{round(rate, 6).normalize():f}"


def other_terms(price: ListedPrice) -> str:
    parts = [
        f"above {above:,}: {rate_text(rates.get('input'))} in, {rate_text(rates.get('output'))} out"
        for above, rates in price.long_context.items()
    ]
    parts += [
        f"{kind} {rate_text(rate)} {unit_of(kind)[1]}"
        for kind, rate in sorted(price.rates.items())
        if kind not in MAIN_KINDS
    ]
    tiers = price.tiers and f"tiers: {', '.join(price.tiers)}"
    return "; ".join(
        filter(None, [price.note, price.hours and f"{price.hours} UTC", *parts, tiers or None])
    )


def settings_lines(entry: MissingRates) -> str:
    # A JSON string is a TOML string too. The rates are left open: a 0 would book the calls as free.
    provider, model = (
        printable(json.dumps(name, ensure_ascii=False)) for name in (entry.provider, entry.model)
    )
    lines = [f"[[prices]]  # {entry.calls:,} calls", f"provider = {provider}", f"model = {model}"]
    return "\n".join(
        lines + [f"{kind} = ?  # USD {unit_of(kind)[1]}" for kind in sorted(entry.kinds)]
    )
