"""The one request that a tracked program makes of the server, and its answer."""

from typing import Annotated

import msgspec

from tokenbook.config.budget import Budget, HoldSettings
from tokenbook.config.deals import Deal, Discount
from tokenbook.config.price_entry import PriceEntry
from tokenbook.config.settings import ProviderSettings, Settings
from tokenbook.model.usage import Ceiling

REPORT_PATH = "/v1/ledger"
MAX_RECORDS = 500
MAX_REPORT_BYTES = 8 * 2**20
# The id of a held call is its own, this, and the server's seal on the hold.
SEAL_MARK = "."
_Name = Annotated[str, msgspec.Meta(max_length=64)]


class HoldRequest(msgspec.Struct, frozen=True):
    start: msgspec.Raw
    ceiling: Ceiling
    limits: Annotated[
        dict[_Name, Annotated[int, msgspec.Meta(ge=0, le=10**18)]], msgspec.Meta(max_length=64)
    ] = {}
    is_under_way: bool = False


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    """Sending one twice adds nothing. An empty one says that its process is alive."""

    # Random, and one process's.
    session: _Name
    # Of the terms that the sender has.
    terms_mark: _Name = ""
    # Each is a Call. They are read one by one, so that a bad one costs no other.
    records: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_RECORDS)] = []
    hold: HoldRequest | None = None
    is_last: bool = False


class Terms(msgspec.Struct, frozen=True):
    """What a program needs to tell whose call is whose, what it cost and if it must be held."""

    key_name: str
    key_tags: dict[str, str]
    providers: dict[str, ProviderSettings]
    prices: tuple[PriceEntry, ...]
    aliases: dict[str, str]
    discounts: tuple[Discount, ...]
    free: tuple[Deal, ...]
    budgets: tuple[Budget, ...]
    holds: HoldSettings

    @classmethod
    def of(cls, settings: Settings, key_name: str, key_tags: dict[str, str]) -> "Terms":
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


class Refusal(msgspec.Struct, frozen=True, array_like=True):
    status: int
    code: str
    message: str
    retry_seconds: int | None


class Verdict(msgspec.Struct, frozen=True):
    call_id: str
    held_nanos: int | None
    asked_model: str | None
    refusal: Refusal | None


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    terms_mark: str
    # Only if the report's mark was another.
    terms: Terms | None = None
    # Why a record was not taken, if one was not.
    complaint: str | None = None
    verdict: Verdict | None = None
