"""What the `[bodies]` table can say."""

from decimal import Decimal
from typing import Annotated, ClassVar

import msgspec

from tokenbook.model.periods import DAY_MS


class BodySettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {
        "bodies": "a table headed [bodies]",
        "store": "store = true",
        "features": 'features = ["support-chat"], in brackets',
        "max_kb": "max_kb = 256, from 1 to 16384",
        "keep_days": "keep_days = 7",
        "prefix_hashes": "prefix_hashes = false",
    }

    store: bool = False
    # None is every call, tagged or not.
    features: frozenset[str] | None = None
    # For one call's prompt and answer together.
    max_kb: Annotated[int, msgspec.Meta(ge=1, le=16_384)] = 256
    keep_days: Decimal = Decimal(7)
    prefix_hashes: bool = True

    def __post_init__(self) -> None:
        if not (self.keep_days.is_finite() and 0 < self.keep_days <= 3660):
            raise ValueError(
                "`keep_days` must be above 0 and at most 3660. Write it like keep_days = 7"
            )

    @property
    def keep_ms(self) -> int:
        return int(self.keep_days * DAY_MS)

    def stores(self, feature: str | None) -> bool:
        return self.store and (self.features is None or feature in self.features)
