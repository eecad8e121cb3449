"""Usage that only a provider's report has, for the days before the ledger began.

It is never stored as calls. It is worked out from the stored bills for each query
(`reconcile/history.py`), so budgets cannot count it, and calls that are imported later displace it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from operator import add

import msgspec
from msgspec.structs import astuple

from tokenbook.ledger.imports import ImportStore
from tokenbook.ledger.query import Filter, Group, Query, Totals
from tokenbook.ledger.reader import ChargeSum
from tokenbook.model.call import BILLED, TAG_PREFIX
from tokenbook.model.money import usd
from tokenbook.model.periods import HOUR_MS, day_start_ms, period_days
from tokenbook.model.usage import STANDARD_TIER, CostStatus

REPORT_SOURCE = "provider_report"
# The value of a field that a report does not give. Null would mean that the calls had none.
REPORT_LABEL = "(provider's report)"
# The kind of a charge that has no count. Its quantity is its cost.
AMOUNT_KIND = "amount"
_UNREPORTED = ("feature", "user", "session", "key", "api", "hour")
_LIVE = Filter("source", ("import",), exclude=True)


def ledger_start_ms(store: ImportStore) -> int | None:
    """Return when the ledger began, or None if it is empty. Older imports do not move it."""
    if not (span := store.time_span(Query())):
        return None
    first_import = next((entry for entry in store.imports() if entry.first_ms), None)
    if not first_import:
        return span[0]
    live = Query(("day",), (_LIVE,), zone=store.rollup_zone)
    if days := [date.fromisoformat(str(day)) for (day,) in store.sums(live, ("calls",))]:
        first_day = Query((), (_LIVE,), min(days), min(days), live.zone)
        if (times := store.time_span(first_day)) and times[0] <= first_import.time_ms:
            return times[0]
    return first_import.first_ms


class ReportedUsage(msgspec.Struct, frozen=True, gc=False):
    """One kind of usage of one model, on one of the provider's days."""

    day: date
    provider: str
    account: str
    model: str | None
    kind: str | None
    tier: str | None
    # Either count is None if the report does not give it.
    quantity: int | None
    requests: int | None
    cost_nanos: int
    # `priced` for a billed amount, and `estimated` for counts at the ledger's rates.
    cost_status: CostStatus

    def value(self, dimension: str) -> str | None:
        if dimension == "hour":
            return f"{self.day} (all day)"
        if dimension in ("day", "week", "month"):
            first = str(period_days(dimension, self.day)[0])
            return first[:7] if dimension == "month" else first
        if dimension in _UNREPORTED or dimension.startswith(TAG_PREFIX):
            return REPORT_LABEL
        fixed = {"source": REPORT_SOURCE, "billing": BILLED, "usage_status": "final"}
        return fixed.get(dimension) or getattr(self, dimension, None)

    def figures(self) -> dict[str, int]:
        """Return what it adds to the fields of Totals."""
        kind, quantity, calls = self.kind or "", self.quantity or 0, self.requests or 0
        if self.requests is None and self.cost_status == "unknown":
            calls = 1  # There was at least one, and it must make the sum a lower bound.
        figures = {"calls": calls, self.cost_status: calls, "cost_nanos": self.cost_nanos}
        if quantity and kind.startswith(("input", "cache_", "output")):
            side = "output" if kind.startswith("output") else "input"
            figures |= {f"{side}_tokens": quantity, f"{side}_known": 1}
            for cached in filter(kind.startswith, ("cache_read", "cache_write")):
                figures[f"{cached}_tokens"] = quantity
        return figures


class ReportedHistory:
    """Answers queries about reported usage, as a store does about calls."""

    def __init__(self, usage: Sequence[ReportedUsage] = ()) -> None:
        self._usage = usage

    def matching(self, query: Query) -> Iterator[ReportedUsage]:
        """A provider's day is shown under the same date in any time zone."""
        start_ms, end_ms = query.span_ms
        noons = {
            d: day_start_ms(d, query.zone) + 12 * HOUR_MS for d in {u.day for u in self._usage}
        }
        for usage in self._usage:
            tests = (
                ((usage.value(f.dimension) or "") in f.values) != f.exclude for f in query.where
            )
            if start_ms <= noons[usage.day] < end_ms and all(tests):
                yield usage

    def totals(self, query: Query) -> dict[Group, Totals]:
        sums: dict[Group, Counter[str]] = defaultdict(Counter)
        for usage in self.matching(query):
            sums[tuple(map(usage.value, query.by))].update(usage.figures())
        return {group: Totals(**figures) for group, figures in sums.items()}

    def added_to(self, recorded: Mapping[Group, Totals], query: Query) -> dict[Group, Totals]:
        """Return the ledger's totals for a query, with the reported usage in them."""
        both = dict(recorded)
        for group, totals in self.totals(query).items():
            both[group] = Totals(*map(add, astuple(both.get(group, Totals())), astuple(totals)))
        return both

    def charge_sums(self, query: Query) -> Iterator[ChargeSum]:
        for usage in self.matching(query):
            group, nanos = tuple(map(usage.value, query.by)), usage.cost_nanos
            kind, quantity = AMOUNT_KIND, nanos
            if usage.kind and usage.quantity:
                kind, quantity = usage.kind, usage.quantity
            names = group, usage.model, usage.tier or STANDARD_TIER, kind
            if usage.cost_status != "unknown":
                yield ChargeSum(*names, "rate", 0, 1, quantity, nanos)

    def lacks_requests(self, query: Query) -> bool:
        days = defaultdict[tuple[str, date], bool](bool)
        for usage in self.matching(query):
            days[usage.provider, usage.day] |= usage.requests is not None
        return not all(days.values())

    def notes(self, query: Query) -> Iterator[str]:
        if not (usage := list(self.matching(query))):
            return
        days = sorted({each.day for each in usage})
        period = " to ".join(dict.fromkeys(map(str, (days[0], days[-1]))))
        providers = " and ".join(sorted({each.provider for each in usage}))
        nanos = sum(each.cost_nanos for each in usage)
        yield (
            f"${usd(nanos):,.2f} for {period}, before the ledger began, is from the usage that "
            f"{providers} reported. It has no tags, is in the provider's days, and counts against "
            f"no budget. `--where source!={REPORT_SOURCE}` leaves it out."
        )
        if self.lacks_requests(query):
            yield "A provider's report does not count its calls, so the number of calls is too low."
        if any(each.cost_status != "priced" for each in usage):
            yield "Reported tokens with no billed amount are priced at tokenbook's own rates."
        if models := sorted({str(each.model) for each in usage if each.cost_status == "unknown"}):
            yield f"The reported usage of {', '.join(models)} has no price, and is not in the cost."


NO_HISTORY = ReportedHistory()
