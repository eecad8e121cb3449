"""What a reader must know of a period in which calls have become summaries."""

from collections.abc import Iterator

from msgspec.structs import replace

from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.retention.summaries import PRUNED
from tokenbook.ledger.store import Store
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.periods import SLOT_MS

SUMMARIES_NOTE = (
    "Some calls of this period are pruned. They are in every total, but not in percentiles, and "
    "lists show their summaries."
)


def pruning_notes(store: Store, query: Query) -> Iterator[str]:
    """Where the query's totals are not what they were before pruning."""
    named = [c for c in query.where if c.dimension in ("user", "session") or _is_tag(c)]
    is_cut = any(ms % SLOT_MS for ms in (query.start_ms, query.end_ms or 0))
    if not (named or is_cut) or not store.has_summaries(query):
        return
    others = [condition for condition in query.where if condition not in named]
    for condition in named:
        name = condition.dimension
        forgotten = replace(query, by=(), where=(*others, Filter(name, (PRUNED,))))
        if PRUNED not in condition.values and (found := store.sums(forgotten, ("calls",))):
            fate = "counted here, and some may not belong"
            fate = fate if condition.exclude else "left out here, and some may belong"
            (calls,) = found[()]
            yield f"The {name} of {calls:,} pruned calls is no longer known. They are {fate}."
    if is_cut and query.end_ms:
        edge = query.end_ms - query.end_ms % SLOT_MS
        if store.has_summaries(Query(start_ms=edge, end_ms=query.end_ms)):
            yield (
                "Pruned calls are dated to the quarter hour, so a period may count some that "
                "came up to 15 minutes after its end."
            )


def _is_tag(condition: Filter) -> bool:
    return condition.dimension.startswith(TAG_PREFIX)
