"""The models whose calls lack a rate, without reading every one of those calls."""

import msgspec

from tokenbook.ledger.query import Filter, Query
from tokenbook.reports.report import ReportLine
from tokenbook.services.context import AppContext
from tokenbook.services.doctor import MissingRates, missing_rates

_MOST_MODELS = 20
_CALLS_READ = 10
# The counts are whole, so what is missing is a rate.
LACKS_A_RATE = (Filter("usage_status", ("final",)), Filter("cost_status", ("partial", "unknown")))


class UnpricedModel(msgspec.Struct, frozen=True):
    # Its group is the provider and the model.
    line: ReportLine
    # What its latest calls need. Empty if today's prices cover them, or if no entry can.
    entries: list[MissingRates]
    is_priced_now: bool


def unpriced_models(books: AppContext) -> list[UnpricedModel]:
    """Those with the most such calls."""
    query, found = Query(("provider", "model"), LACKS_A_RATE), []
    for group, totals in books.store.top(query, _MOST_MODELS, "calls").items():
        own = (
            Filter(name, (str(value or ""),)) for name, value in zip(query.by, group, strict=True)
        )
        latest = books.store.page(Query(where=(*LACKS_A_RATE, *own)), _CALLS_READ)
        repriced = list(map(books.prices.reprice, latest))
        kinds: dict[str, set[str]] = {}
        for call in repriced:
            for model, settings in missing_rates(call).items():
                kinds.setdefault(model, set()).update(settings)
        entries = [
            MissingRates(str(group[0]), model, totals.calls, kinds[model]) for model in kinds
        ]
        is_priced_now = all(call.cost_status in ("priced", "estimated") for call in repriced)
        found.append(UnpricedModel(ReportLine(group, totals), entries, is_priced_now))
    return found
