"""What the `[bodies]` table can say."""

from typing import ClassVar

import msgspec


class BodySettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    EXAMPLES: ClassVar[dict[str, str]] = {"bodies": "a table headed [bodies]"}
