"""`Call`, which is both a journal record and a ledger row, and the fields to group calls by."""

from datetime import datetime
from decimal import Decimal
from operator import itemgetter
from typing import Any, Literal, NoReturn

import msgspec

from tokenbook.model.errors import InputError, suggest
from tokenbook.model.estimate import EstimateBasis
from tokenbook.model.money import EXACT_JSON, decimal_text, optional_usd, usd_text
from tokenbook.model.periods import from_ms
from tokenbook.model.usage import CostStatus, UsageStatus, is_token_kind, unit_of

DEFAULT_ACCOUNT = "default"
UNTAGGED_LABEL = "(untagged)"
# Values of `billing`. Subscription use has a cost of zero, and its list value in `list_nanos`.
BILLED, SUBSCRIPTION = "billed", "subscription"
# Values of `revision`. Each further result for the same request has a higher one.
STARTED, LOST, FIRST_RESULT = 0, 1, 2
# The usage is free of charge, or it is included in the price that the response states.
NoChargeReason = Literal["free", "stated"]


class Charge(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One line of a call's cost. `rate`, `source` and the cost are None when it has no price."""

    model: str | None
    kind: str
    quantity: int
    context_tokens: int
    rate: Decimal | None
    # Where the rate came from. This text is only for display.
    source: str | None
    cost_nanos: int | None
    no_charge_reason: NoChargeReason | None = None

    @property
    def per(self) -> int:
        """The quantity that `rate` is the price of."""
        return unit_of(self.kind)[0]

    @property
    def cost_usd(self) -> Decimal | None:
        return optional_usd(self.cost_nanos)


class _PublicCharge(msgspec.Struct, gc=False):
    """A Charge as public JSON has it."""

    model: str | None
    kind: str
    quantity: int
    rate: str | None
    per: int
    source: str | None
    cost_usd: str | None


def _required(name: str) -> Any:
    """Let a required field follow an optional one.

    Otherwise a Call could be built only by keywords, which takes ten times as long for a whole row.
    """

    def fail() -> NoReturn:
        raise msgspec.ValidationError(f"Object missing required field `{name}`")

    return msgspec.field(default_factory=fail)


class Call(msgspec.Struct, frozen=True, omit_defaults=True, gc=False, tag_field="v", tag=2):
    """One request and what it cost. `docs/reference/ledger.md` describes each public field.

    The tag is the version of the record format. `ledger.upgrade` reads the earlier one.
    """

    id: str
    time_ms: int
    recorded_ms: int
    source: str
    provider: str
    # None in a record whose account is not known. A row always has one.
    account: str | None = None
    api: str = _required("api")
    endpoint: str = _required("endpoint")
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
    # If `provider` is an unknown host: its URL, unless that is HTTPS on the default port.
    host_url: str | None = None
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
    # The counts are second-hand: they come from a log or a span, not from the response.
    retold: bool = False
    # The holder of a virtual key sent this record, so it is trusted less than what we observed.
    # A span that is sent with a key is both client-reported and second-hand.
    client_reported: bool = False
    # What had to be assumed to read the usage. Pricing repeats it in `cost_note`.
    assumption: str | None = None
    # The price that the response states.
    stated_nanos: int | None = None
    # When the provider's cache expires, as far as this record knows.
    expires_ms: int | None = None

    cost_nanos: int | None = None
    cost_status: CostStatus = "unknown"
    cost_note: str | None = None
    charges: tuple[Charge, ...] = ()
    billing: str = BILLED
    # A subscription's response or an agent's log shows `billing`, so no answer can change it.
    billing_proven: bool = False
    # How often the user has changed `billing`. The latest answer outranks a replay of the log.
    billing_changes: int = 0
    # The list value, where the cost is something else: zero, or the stated price.
    list_nanos: int | None = None
    # How certain the list value of subscription use is. `cost_note` gives the reason.
    list_status: CostStatus | None = None
    # Our estimate of the whole cost, if the usage is incomplete, and what the estimate rests on.
    # It is at least `cost_nanos`, and is never added to it.
    likely_nanos: int | None = None
    likely_basis: EstimateBasis | None = None
    # The user has said that budgets are to count only the known cost.
    released: bool = False
    # The amount held for the call under a limit, and the model that the request named.
    held_nanos: int | None = None
    asked_model: str | None = None
    # The tokens held for it under a budget of tokens.
    token_hold: int | None = None
    # The output cap that a limit set on the request.
    output_cap: int | None = None
    # Under a limit: a hash of the input that the request only refers to, and a bound on the rest.
    stored_input: str | None = None
    shown_tokens: int | None = None
    # Keyed hashes of the prompt's prefixes; see `model.prefixes`.
    prefixes: bytes | None = None

    # For a call that a limit rejected: the budget's name (None for a job's limit), the limit
    # that the call did not fit, and the model if the reason was that it has no price.
    rejected_by: str | None = None
    rejected_limit_nanos: int | None = None
    unpriced_model: str | None = None

    # The remaining fields are used for merging and recovery.
    revision: int = STARTED
    # What a client's result cost when the server received it. Repricing leaves this alone.
    reported_nanos: int | None = None
    # What budgets counted beyond that, if its usage was incomplete.
    reported_assumed_nanos: int | None = None
    # False for a request that only fetches a response that another request created.
    creates: bool = True
    # The id under which a tokenbook proxy recorded this request, from the response's header.
    proxy_call_id: str | None = None
    # Hashes that stand for a span and the one around it; see `model.span_nesting`.
    span_id: str | None = None
    parent_span_id: str | None = None
    # Tells apart responses that one source saw with the same id. A number means a later one than
    # the response that has none. Anything else is a digest of the content.
    variant: str | None = None
    # The time whose rates apply. None if the call came with no time at all.
    price_time_ms: int | None = None
    completion_window: str | None = None
    mode: str | None = None
    # How often the stored record was amended. An amended record outranks a replay of the original.
    repriced: int = 0
    # How often `tokenbook reprice` corrected a client's record. It then outranks other reports.
    corrections: int = 0
    # While the call is in flight, the journal that its result will be written to.
    writer: str | None = None
    # In a summary row, the number of pruned calls whose figures it sums.
    summarizes: int | None = None
    # The tombstones of pruned calls and erased users; see `ledger.retention.tombstones`.
    marks: bytes | None = None

    @property
    def precedence(self) -> tuple[int, bool, int, int]:
        """Orders one request's records. If a client reports it twice, the higher cost is kept.

        At the same cost, only final usage replaces an estimate with less.
        """
        if self.reported_nanos is None:
            return -1, False, 0, self.revision
        is_final = self.usage_status == "final"
        return self.reported_nanos, is_final, self.reported_assumed_nanos or 0, self.revision

    @property
    def weight(self) -> int:
        """The number of calls that this row counts as."""
        return self.summarizes or 1

    @property
    def time(self) -> datetime:
        return from_ms(self.time_ms)

    @property
    def recorded_at(self) -> datetime:
        return from_ms(self.recorded_ms)

    @property
    def cost_usd(self) -> Decimal | None:
        return optional_usd(self.cost_nanos)

    @property
    def list_usd(self) -> Decimal | None:
        return optional_usd(self.list_nanos)

    @property
    def likely_usd(self) -> Decimal | None:
        return optional_usd(self.likely_nanos)

    @property
    def is_undated_import(self) -> bool:
        """Whether the call is only dated by its import, so that no budget may count it."""
        return self.price_time_ms is None and self.source == "import"

    @property
    def assumed_nanos(self) -> int:
        """What budgets count beyond an incomplete cost: up to the estimate, or else the hold."""
        if self.cost_status in ("priced", "estimated") or self.writer or self.released:
            return 0
        if self.is_undated_import:
            return 0
        counted, basis = self.likely_nanos or 0, self.likely_basis
        if self.likely_nanos is None or basis is None or basis.is_blind:
            counted = max(counted, self.held_nanos or 0)
        return max(counted - (self.cost_nanos or 0), 0)

    @property
    def has_hold(self) -> bool:
        """Whether its result has a hold to settle. A request counts as 1 however it ends."""
        return bool(self.held_nanos or self.token_hold)

    @property
    def known_tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    @property
    def assumed_tokens(self) -> int:
        """Like `assumed_nanos`, for budgets of tokens."""
        if self.usage_status in ("final", "none", "settled") or self.writer or self.released:
            return 0
        basis = self.likely_basis
        items = basis.items if basis else ()
        counted = sum(item.quantity for item in items if is_token_kind(item.kind))
        if basis is None or not items or basis.is_blind:
            counted = max(counted, self.token_hold or 0)
        return max(counted - self.known_tokens, 0)

    @property
    def raw_usage(self) -> Any:
        """The provider's usage object as it was sent."""
        return None if self.raw_usage_json is None else EXACT_JSON.decode(self.raw_usage_json)

    def to_json(self) -> dict[str, Any]:
        """The public fields, ready for `msgspec.json.encode`."""
        fields = dict(zip(JSON_FIELDS, self.json_values(), strict=True))
        fields["charges"] = list(map(msgspec.structs.asdict, fields["charges"]))
        return fields

    def json_values(self) -> list[Any]:
        """The values of JSON_FIELDS. For many calls, this is much faster than `to_json`."""
        values = self.public_values()
        charges = [
            _PublicCharge(
                line.model,
                line.kind,
                line.quantity,
                None if line.rate is None else decimal_text(line.rate),
                unit_of(line.kind)[0],
                line.source,
                None if line.cost_nanos is None else usd_text(line.cost_nanos),
            )
            for line in self.charges
        ]
        values += charges, self.raw_usage_json and msgspec.Raw(self.raw_usage_json)
        return values

    def public_values(self) -> list[Any]:
        """The values of PUBLIC_FIELDS, with amounts as text."""
        values = list(_stored_values(msgspec.structs.astuple(self)))
        values[_TIME] = moment = from_ms(self.time_ms)
        values[_RECORDED] = moment if self.recorded_ms == self.time_ms else self.recorded_at
        for place in _AMOUNTS:
            if values[place] is not None:
                values[place] = usd_text(values[place])
        return values


TOKEN_FIELDS = (
    "input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens",
)  # fmt: skip
PUBLIC_FIELDS = (
    "id", "time", "provider", "account", "api", "model", "response_id", "request_id", "attempt",
    "source", "key", "billing", "recorded_at", "endpoint", "client", "status", "error",
    "finish_reason", "tier", "region", "completion_window", "mode", "latency_ms", "first_token_ms",
    "feature", "user", "session", "tags", *TOKEN_FIELDS, "cost_usd", "list_usd", "usage_status",
    "usage_note", "cost_status", "cost_note", "list_status", "retold", "summarizes", "likely_usd",
    "output_cap",
)  # fmt: skip
JSON_FIELDS = (*PUBLIC_FIELDS, "charges", "raw_usage")
# The fields that public ones are converted from.
_TIMES = {"time": "time_ms", "recorded_at": "recorded_ms"}
_STORED = [_TIMES.get(name, name.replace("_usd", "_nanos")) for name in PUBLIC_FIELDS]
_stored_values = itemgetter(*map(Call.__struct_fields__.index, _STORED))
_TIME, _RECORDED = map(PUBLIC_FIELDS.index, _TIMES)
_AMOUNTS = [place for place, name in enumerate(PUBLIC_FIELDS) if name.endswith("_usd")]

# A dimension is what calls can be grouped and filtered by: a period, a field or a tag.
TAG_PREFIX = "tag:"
PERIOD_DIMENSIONS = ("hour", "day", "week", "month")
FIELD_DIMENSIONS = (
    "provider", "account", "model", "feature", "user", "session", "tier", "key", "api", "status",
    "finish_reason", "error", "source", "billing", "usage_status", "cost_status", "list_status",
)  # fmt: skip


def parse_dimension(text: str) -> str:
    name = text.strip().lower()
    if name.startswith((TAG_PREFIX, "tag.")) and (tag := name[len(TAG_PREFIX) :]):
        return tag if tag in ("feature", "user", "session") else TAG_PREFIX + tag
    name = name.replace("-", "_").replace(" ", "_")
    if name in PERIOD_DIMENSIONS or name in FIELD_DIMENSIONS:
        return name
    if name in ("tag", "tags", TAG_PREFIX):
        raise InputError("Name the tag, as in tag:team.")
    choices = [*PERIOD_DIMENSIONS, *FIELD_DIMENSIONS, "tag:NAME"]
    as_tag = f" For a tag, write {TAG_PREFIX}{text.strip().lower()}." * bool(name)
    raise InputError(f"{text!r} is not a field. {suggest(name, choices)}{as_tag}")
