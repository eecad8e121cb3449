"""A call: both a record in the journal and, merged with its like, a row of the ledger."""

from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec

from tokenbook.model.errors import InputError, suggest
from tokenbook.model.money import EXACT_JSON, usd, usd_text
from tokenbook.model.periods import from_ms
from tokenbook.model.usage import CostStatus, UsageStatus, unit_of

TAG_PREFIX = "tag:"
PERIOD_DIMENSIONS = ("hour", "day", "week", "month")
# fmt: off
FIELD_DIMENSIONS = (
    "provider", "account", "model", "feature", "user", "session", "tier", "key", "api", "status",
    "finish_reason", "error", "source", "billing", "usage_status", "cost_status", "list_status",
)
# fmt: on


def parse_dimension(spelling: str) -> str:
    name = spelling.strip().lower()
    if name.startswith((TAG_PREFIX, "tag.")) and name[len(TAG_PREFIX) :]:
        tag = name[len(TAG_PREFIX) :]
        return tag if tag in ("feature", "user", "session") else TAG_PREFIX + tag
    name = name.replace("-", "_").replace(" ", "_")
    if name in PERIOD_DIMENSIONS or name in FIELD_DIMENSIONS:
        return name
    if name in ("tag", "tags", TAG_PREFIX):
        raise InputError("Name the tag, as in tag:team.")
    choices = [*PERIOD_DIMENSIONS, *FIELD_DIMENSIONS, "tag:NAME"]
    raise InputError(f"{spelling!r} is not a field. {suggest(name, choices)}")


DEFAULT_ACCOUNT = "default"
# Values of `billing`. Subscription use costs nothing here; `list_nanos` holds its worth.
BILLED, SUBSCRIPTION = "billed", "subscription"

# A request's later record replaces its earlier one. Results count up from FIRST_RESULT.
STARTED, LOST, FIRST_RESULT = 0, 1, 2


class Charge(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One line of a call's cost. `rate`, `source` and the cost are None when it has no price."""

    model: str | None
    kind: str
    quantity: int
    context_tokens: int
    rate: Decimal | None
    source: str | None
    cost_nanos: int | None

    @property
    def per(self) -> int:
        """The quantity that `rate` is the price of."""
        return unit_of(self.kind)[0]

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.cost_nanos is None else usd(self.cost_nanos)

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "kind": self.kind,
            "quantity": self.quantity,
            "rate": None if self.rate is None else f"{self.rate:f}",
            "per": self.per,
            "source": self.source,
            "cost_usd": None if self.cost_nanos is None else usd_text(self.cost_nanos),
        }


class Call(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False, tag_field="v", tag=1
):
    """One request and what it cost. `docs/ledger.md` describes each public field."""

    id: str
    time_ms: int
    recorded_ms: int
    source: str
    provider: str
    # None in a record that cannot know its account; never in a row.
    account: str | None = None
    api: str
    endpoint: str
    client: str | None = None
    key: str | None = None
    attempt: int | None = None
    feature: str | None = None
    user: str | None = None
    session: str | None = None
    tags: dict[str, str] = {}

    model: str | None = None
    response_id: str | None = None
    request_id: str | None = None
    status: int | None = None
    error: str | None = None
    finish_reason: str | None = None
    tier: str | None = None
    region: str | None = None
    latency_ms: int | None = None
    first_token_ms: int | None = None

    input_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    usage_status: UsageStatus = "pending"
    usage_note: str | None = None
    raw_usage_json: str | None = None
    # The counts were copied by another program, not read from the provider's reply.
    retold: bool = False
    # What reading the reply had to assume. Pricing repeats it in `cost_note`.
    assumption: str | None = None
    # The price that the host's reply states.
    stated_nanos: int | None = None
    # Until when a cache is kept, as far as this record knows.
    expires_ms: int | None = None

    cost_nanos: int | None = None
    cost_status: CostStatus = "unknown"
    cost_note: str | None = None
    charges: tuple[Charge, ...] = ()
    billing: str = BILLED
    # Our own price, where the cost is something else: nothing, or what the host stated.
    list_nanos: int | None = None
    # How sure the worth of subscription use is; `cost_note` says why.
    list_status: CostStatus | None = None
    # What was set aside for it under a limit, and the model that this was for if not `model`.
    held_nanos: int | None = None
    asked_model: str | None = None
    # Keyed marks of the prompt's beginnings, which `core.prefixes` makes and reads.
    prefixes: bytes | None = None

    # The rest serves the merge and recovery.
    revision: int = STARTED
    # False for a request that only fetches a reply that another request caused.
    creates: bool = True
    # The moment whose rates apply; None if the call came with no time at all.
    price_time_ms: int | None = None
    completion_window: str | None = None
    mode: str | None = None
    repriced: int = 0
    # The journal that owes this call a result, while it is in flight.
    writer: str | None = None
    # Set in a row that stands for so many pruned calls. Its figures are their sums.
    summarizes: int | None = None
    # What pruned calls and erased users are known again by; `core.marks` has the form.
    marks: bytes | None = None

    @property
    def weight(self) -> int:
        """The number of calls that it counts as."""
        return self.summarizes or 1

    @property
    def time(self) -> datetime:
        return from_ms(self.time_ms)

    @property
    def recorded_at(self) -> datetime:
        return from_ms(self.recorded_ms)

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.cost_nanos is None else usd(self.cost_nanos)

    @property
    def list_usd(self) -> Decimal | None:
        return None if self.list_nanos is None else usd(self.list_nanos)

    @property
    def assumed_nanos(self) -> int:
        """What budgets count beyond its cost: a call that may have cost more counts at its hold."""
        if not self.held_nanos or self.writer or self.cost_status in ("priced", "estimated"):
            return 0
        return max(self.held_nanos - (self.cost_nanos or 0), 0)

    @property
    def raw_usage(self) -> Any:
        """The provider's usage object as it was sent."""
        return None if self.raw_usage_json is None else EXACT_JSON.decode(self.raw_usage_json)

    def to_json(self) -> dict[str, Any]:
        """The public fields, ready for `msgspec.json.encode`."""
        fields = {name: getattr(self, name) for name in PUBLIC_FIELDS}
        fields["cost_usd"] = None if self.cost_nanos is None else usd_text(self.cost_nanos)
        fields["list_usd"] = None if self.list_nanos is None else usd_text(self.list_nanos)
        fields["charges"] = [charge.to_json() for charge in self.charges]
        fields["raw_usage"] = self.raw_usage_json and msgspec.Raw(self.raw_usage_json)
        return fields


TOKEN_FIELDS = (
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "reasoning_tokens",
)
# fmt: off
COST_FIELDS = (
    "cost_nanos", "cost_status", "cost_note", "charges", "billing", "list_nanos", "list_status",
)
PUBLIC_FIELDS = (
    "id", "time", "provider", "account", "api", "model", "response_id", "request_id", "attempt",
    "source", "key", "billing", "recorded_at", "endpoint", "client", "status", "error",
    "finish_reason", "tier", "region", "completion_window", "mode", "latency_ms", "first_token_ms",
    "feature", "user", "session", "tags", *TOKEN_FIELDS, "cost_usd", "list_usd", "usage_status",
    "usage_note", "cost_status", "cost_note", "list_status", "retold", "summarizes",
)
# fmt: on
