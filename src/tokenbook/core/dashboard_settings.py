"""What the `[dashboard]` table can say."""

from typing import ClassVar

import msgspec


class DashboardSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {"dashboard": "a table headed [dashboard]"}
