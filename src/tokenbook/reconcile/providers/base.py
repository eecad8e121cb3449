"""What is wanted of a provider's reports, and how their lines become a bill."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from typing import Literal

import msgspec

from tokenbook.config.settings import Account
from tokenbook.model.errors import TokenbookError
from tokenbook.model.money import to_nanos, usd_text
from tokenbook.model.periods import DAY_MS
from tokenbook.providers.bills import (
    NO_PROJECT,
    Bill,
    BillLine,
    billing_period,
    covers_project,
    first_unfinished_ms,
)
from tokenbook.reconcile.providers.items import Meaning, is_top_up


class FetchFailed(TokenbookError):
    """Why a report could not be read, as the end of a sentence."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class NoSuchReport(FetchFailed):
    """The host does not have a report at all, as against losing it half way."""


class Order(msgspec.Struct, frozen=True):
    account: Account
    other_projects: frozenset[str]
    since: date
    until: date
    # When the fetch began, so that nothing is taken as finished which was not yet so.
    asked_ms: int

    @property
    def period(self) -> tuple[int, int]:
        return billing_period(self.account.provider.name, self.since, self.until)

    def windows(self, days: int) -> Iterator[tuple[int, int]]:
        """The UTC days that have begun, in spans that a report accepts."""
        start_ms, end_ms = self.period
        end_ms = min(end_ms, (self.asked_ms // DAY_MS + 1) * DAY_MS)
        for window_ms in range(start_ms, end_ms, days * DAY_MS):
            yield window_ms, min(window_ms + days * DAY_MS, end_ms)

    def covers(self, project: str | None) -> bool:
        return covers_project(project, self.account.settings.projects, self.other_projects)

    def bill(
        self,
        holds: Literal["costs", "counts"],
        source: str,
        lines: Iterable[BillLine],
        settled_ms: int,
        notes: Iterable[str] = (),
    ) -> Bill:
        # Narrowed here and not by the provider, so that a misspelt project shows in the notes.
        kept = []
        left_out: Counter[str] = Counter()
        for line in lines:
            if is_top_up(line.item):
                left_out["prepaid top-ups"] += line.cost_nanos or 0
            elif self.covers(line.project):
                kept.append(line)
            else:
                left_out[line.project or NO_PROJECT] += line.cost_nanos or 0
        provider, (start_ms, end_ms) = self.account.provider.name, self.period
        return Bill(
            provider=provider,
            account=self.account.name,
            holds=holds,
            source=source,
            start_ms=start_ms,
            end_ms=end_ms,
            lines=tuple(sorted(kept, key=lambda line: line.start_ms)),
            obtained_ms=self.asked_ms,
            open_from_ms=first_unfinished_ms(provider, settled_ms, start_ms, end_ms),
            notes=(*notes, *self.left_out_note("not this account's usage", left_out)),
        )

    def left_out_note(self, why: str, nanos: Counter[str]) -> list[str]:
        """It names its days, since it stays with whatever part of the bill is not replaced."""
        parts = [f"{name} (${usd_text(total)})" for name, total in sorted(nanos.items()) if total]
        days = f"{self.since} to {self.until}"
        return [f"Left out of {days} as {why}: {', '.join(parts)}."] if parts else []


def bucket_day(start_ms: int, end_ms: int, window: tuple[int, int]) -> int | None:
    """The start of the UTC day that holds a bucket; None if that day was not asked for."""
    day_ms = start_ms - start_ms % DAY_MS
    if not start_ms <= end_ms <= day_ms + DAY_MS:
        raise ValueError("a bucket is not within one UTC day")
    return day_ms if window[0] <= day_ms < window[1] else None


def checked(number: Decimal) -> Decimal:
    if not number.is_finite() or (number and not -400 < number.adjusted() < 18):
        raise ValueError(f"{number} cannot be an amount")
    return number


def dollar_nanos(amount: Decimal, currency: str, per_usd: int = 1) -> int:
    if currency.upper() != "USD":
        raise ValueError(f"an amount is in {currency[:8]!r}, and no rate to dollars is given")
    return to_nanos(checked(amount), per_usd)


def count_lines(
    day_ms: int,
    item: str,
    meaning: Meaning,
    counts: dict[str, int],
    requests: int | None,
    project: str | None,
) -> Iterator[BillLine]:
    """A line for each kind that was used. Only the first has the requests, so that they add up."""
    for kind, quantity in counts.items():
        if quantity or requests:
            yield msgspec.structs.replace(meaning, kind=kind).line(
                start_ms=day_ms,
                end_ms=day_ms + DAY_MS,
                item=item,
                quantity=quantity,
                requests=requests,
                project=project,
            )
            requests = None
