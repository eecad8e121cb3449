"""What the `[alerts]` table can say."""

from typing import ClassVar

import msgspec


class AlertSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {"alerts": "a table headed [alerts]"}
