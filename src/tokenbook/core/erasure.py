"""Finds a user's name in calls and other text, and takes it out."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.core.call import Call
from tokenbook.core.marks import marks_in, packed, user_hash
from tokenbook.core.merge import Row

ERASED = "(erased)"
# Beside the user and the tags, the fields whose text can come from the caller.
FREE_TEXT = ("session", "feature", "key", "client", "endpoint", "usage_note")


class Erasure:
    def __init__(self, name: str, time_ms: int) -> None:
        self.name, self.time_ms = name, time_ms
        # As it stands in JSON, too.
        either = "|".join(map(re.escape, {name, msgspec.json.encode(name).decode()[1:-1]}))
        # What the two spellings share, for a store to search for.
        self.fragment = max(re.split(r'["\\\x00-\x1f]', name), key=len)
        # As a whole word, so that user-1 is not found in user-12. JSON has \n for a new line.
        self._word = re.compile(rf"(?:(?<![^\W_])|(?<=\\[nrt]))(?:{either})(?![^\W_])")
        # Outside the user's own calls, 42 is most likely some other number.
        self.is_distinctive = any(map(str.isalpha, name))

    def is_in(self, text: str) -> bool:
        return bool(self._word.search(text))

    def owns(self, row: Row) -> bool:
        return row.call.user == self.name

    def cleared(self, record: Call) -> Call:
        """The record itself if the name is not in it."""
        is_own = record.user == self.name
        if not (is_own or self.is_distinctive):
            return record
        # Another user's name may hold this one, as team-a-lead holds team-a.
        other = "" if is_own else record.user or ""

        def shows(text: str | None) -> bool:
            if text and self.name in other:
                text = text.replace(other, "")
            return bool(text and self._word.search(text))

        fields: dict[str, Any] = {f: ERASED for f in FREE_TEXT if shows(getattr(record, f))}
        tags = {
            ERASED if shows(name) else name: ERASED if shows(value) else value
            for name, value in record.tags.items()
        }
        if is_own:
            marks = packed([*marks_in(record), (user_hash(self.name), self.time_ms)])
            fields |= {"user": ERASED, "session": record.session and ERASED, "marks": marks}
            fields["prefixes"] = None
        return replace(record, tags=tags, **fields) if fields or tags != record.tags else record

    def rewritten(self, row: Row) -> Row:
        """The row without the name. It outranks any replay of the records as they were."""
        call, *records = (
            replace(self.cleared(record), repriced=record.repriced + 1)
            for record in (row.call, *row.records)
        )
        return Row(call, tuple(records))

    def touches(self, row: Row) -> bool:
        return any(self.cleared(record) is not record for record in (row.call, *row.records))
