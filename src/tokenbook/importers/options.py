"""The options of an import. They are stored in bookmarks, so their names are fixed."""

from typing import Literal

import msgspec


class ImportOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The options of `tokenbook import`. A file is read again if they have changed."""

    # For agent logs that do not show how their calls were paid for. False means a subscription.
    billed: bool | None = None
    provider: str | None = None
    model: str | None = None
    batch: bool = False
    pages: int | None = None
    # For a user's own log: each `--column`, and the zone of times that have none.
    columns: tuple[str, ...] = ()
    zone: str | None = None

    @property
    def billing(self) -> Literal["billed", "subscription"] | None:
        return None if self.billed is None else "billed" if self.billed else "subscription"

    @property
    def has_overrides(self) -> bool:
        return bool(self.provider or self.model or self.batch or self.pages)
