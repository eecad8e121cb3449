"""Fills a home folder with the demo."""

from datetime import datetime
from pathlib import Path
from random import Random

from msgspec.structs import replace

from tokenbook.core.periods import to_ms
from tokenbook.core.settings_file import SETTINGS_FILE
from tokenbook.ledger.bills import store_bills
from tokenbook.operations.books import open_books
from tokenbook.operations.demo.bills import made_up_bills
from tokenbook.operations.demo.budgets import budget_settings
from tokenbook.operations.demo.replies import metered
from tokenbook.operations.demo.traffic import planned_calls


def fill_home(home: Path, now: datetime) -> None:
    with open_books(home) as books:
        dice, book = Random(0), books.prices
        tracked, served = [], []
        for plan in planned_calls(now, book.settings.zone):
            call = metered(plan, book, dice)
            if plan.source:
                tracked.append(call)
            # The provider finishes, and bills, what the caller did not stay to hear.
            is_unheard = plan.ending in ("cut", "timeout")
            served.append(
                metered(replace(plan, ending="whole"), book, dice) if is_unheard else call
            )
        with books.store.writing():
            books.store.add(tracked)
        store_bills(books.store, made_up_bills(served, to_ms(now)))
    (home / SETTINGS_FILE).write_text(budget_settings(tracked, to_ms(now)), "utf-8")
