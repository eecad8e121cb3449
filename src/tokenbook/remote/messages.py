"""The one request that a tracked program makes of the server, and its answer."""

import hashlib
from typing import Annotated

import msgspec
from msgspec.structs import replace

from tokenbook.config.prices import DealScope, Discount, PriceEntry
from tokenbook.config.sections import Budget, HoldSettings
from tokenbook.config.settings import ProviderSettings, Settings
from tokenbook.metering.tags import Tags
from tokenbook.model.call import Call
from tokenbook.model.usage import RequestBounds

REPORT_PATH = "/v1/ledger"
MAX_RECORDS = 500
MAX_REPORT_BYTES = 8 * 2**20
# The id of a held call is its own, this, and the server's seal on the hold.
SIGNATURE_SEPARATOR = "."
_Name = Annotated[str, msgspec.Meta(max_length=64)]


class HoldRequest(msgspec.Struct, frozen=True):
    start: msgspec.Raw
    ceiling: RequestBounds
    limits: Annotated[
        dict[_Name, Annotated[int, msgspec.Meta(ge=0, le=10**18)]], msgspec.Meta(max_length=64)
    ] = {}
    is_under_way: bool = False


class ClientReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """Sending one twice adds nothing. An empty one says that its process is alive."""

    # Random, and one process's.
    session: _Name
    # Of the terms that the sender has.
    terms_mark: _Name = ""
    # Each is a Call. They are read one by one, so that a bad one costs no other.
    records: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_RECORDS)] = []
    hold: HoldRequest | None = None
    is_last: bool = False


class ServerSettings(msgspec.Struct, frozen=True):
    """What a program needs to tell whose call is whose, what it cost and if it must be held."""

    key_name: str
    key_tags: dict[str, str]
    providers: dict[str, ProviderSettings]
    prices: tuple[PriceEntry, ...]
    aliases: dict[str, str]
    discounts: tuple[Discount, ...]
    free: tuple[DealScope, ...]
    budgets: tuple[Budget, ...]
    holds: HoldSettings

    @classmethod
    def of(cls, settings: Settings, key_name: str, key_tags: dict[str, str]) -> "ServerSettings":
        providers = {
            name: ProviderSettings(
                provider=table.provider,
                base_url=table.base_url,
                include_usage=table.include_usage,
                region=table.region,
                deployments=table.deployments,
            )
            for name, table in settings.providers.items()
        }
        blocking = tuple(budget for budget in settings.budgets if budget.action == "block")
        pricing = settings.prices, settings.aliases, settings.discounts, settings.free
        return cls(key_name, key_tags, providers, *pricing, blocking, settings.holds)


class HoldRejection(msgspec.Struct, frozen=True, array_like=True):
    status: int
    code: str
    message: str
    retry_seconds: int | None


class HoldResponse(msgspec.Struct, frozen=True):
    call_id: str
    held_nanos: int | None
    asked_model: str | None
    refusal: HoldRejection | None


class ReportResponse(msgspec.Struct, frozen=True, omit_defaults=True):
    terms_mark: str
    # Only if the report's mark was another.
    terms: ServerSettings | None = None
    # Why a record was not taken, if one was not.
    complaint: str | None = None
    verdict: HoldResponse | None = None


def record_tags(record: Call) -> Tags:
    return Tags(record.feature, record.user, record.session, record.tags)


def with_tags(record: Call, tags: Tags) -> Call:
    return replace(
        record, feature=tags.feature, user=tags.user, session=tags.session, tags=tags.others
    )


def attribute_to_key(record: Call, key_name: str, key_tags: Tags) -> Call:
    """The record as the server's ledger has it: with the key's name and tags, and a new id."""
    record = replace(with_tags(record, key_tags.over(record_tags(record))), key=key_name)
    client_id = record.id.partition(SIGNATURE_SEPARATOR)[0]
    return replace(record, id=reported_id(record, client_id), client_reported=True)


def reported_id(record: Call, client_id: str) -> str:
    """Hash the key, time and tags, so that a later record cannot reassign the spend."""
    tags = record.feature, record.user, record.session, sorted(record.tags.items())
    owner = record.key, client_id, record.time_ms, record.provider, record.account, record.api, tags
    # Clients compute this too, and stored ids must keep matching, so its form cannot change.
    return f"{record.time_ms:011x}k{hashlib.sha256(ascii(owner).encode()).hexdigest()[:16]}"


def encode_record(record: Call) -> bytes:
    """Label it as format 1, which has all that a client may set, so any server release takes it."""
    return msgspec.json.encode(record).replace(b'{"v":2', b'{"v":1', 1)
