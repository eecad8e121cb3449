from collections import Counter
from decimal import Decimal
from pathlib import Path

from tokenbook.config.settings import ProviderSettings, Settings
from tokenbook.model.money import usd
from tokenbook.providers.bills import days_text
from tokenbook.reconcile.files.read import read_bill_file
from tokenbook.reconcile.hints import BillHints

SAMPLES = Path(__file__).parent / "samples"


def account(provider, *projects):
    settings = Settings(providers={provider: ProviderSettings(projects=projects)})
    return next(found for found in settings.accounts() if found.path_name == provider)


def read(path, provider="upstage", *projects, **hints):
    (bill,) = read_bill_file(SAMPLES / path, account(provider, *projects), BillHints(**hints))
    return bill


def period(bill, part=None):
    return days_text(bill.provider, (part or bill).start_ms, (part or bill).end_ms)


def costs(bill):
    return [(period(bill, line), line.category, usd(line.cost_nanos)) for line in bill.lines]


def by_category(bill):
    sums = Counter()
    for line in bill.lines:
        sums[line.category] += usd(line.cost_nanos)
    return dict(sums)


def decimals(**amounts):
    return {name: Decimal(text) for name, text in amounts.items()}
