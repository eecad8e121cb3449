"""Finds a user's name in calls and other text, and takes it out."""

import re
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.retention.summaries import forget_dimensions
from tokenbook.ledger.retention.tombstones import pack_tombstones, read_tombstones, user_hash
from tokenbook.model.call import Call
from tokenbook.model.merge import Row

ERASED = "(erased)"
# Beside the user and the tags, the fields whose text can come from the caller.
FREE_TEXT = ("session", "feature", "key", "client", "endpoint", "usage_note", "rejected_by")
# An address or an id, unlike chat, team-a, v1 or 42, is hardly ever part of something else.
_DISTINCTIVE = re.compile(r".+@.|(?=.*\d)(?=.*[^\W\d_]).{6}")


class Erasure:
    def __init__(self, name: str, time_ms: int, everywhere: bool = False) -> None:
        self.name, self.time_ms = name, time_ms
        # Whether the word means the user wherever it stands.
        self.everywhere = everywhere or bool(_DISTINCTIVE.match(name))
        self._in_json = msgspec.json.encode(name).decode()[1:-1]
        either = "|".join(map(re.escape, {name, self._in_json}))
        # What the two spellings share, for a store to search for.
        self.fragment = max(re.split(r'["\\\x00-\x1f]', name), key=len)
        # As a whole word, so that user-1 is not found in user-12. JSON has \n for a new line.
        self._word = re.compile(rf"(?:(?<![^\W_])|(?<=\\[nrt]))(?:{either})(?![^\W_])")

    def is_in(self, text: str) -> bool:
        return bool(self._word.search(text))

    def is_in_record(self, json: str) -> bool:
        return self.is_in(json) if self.everywhere else f'"user":"{self._in_json}"' in json

    def is_in_alert(self, text: str) -> bool:
        """An alert puts names in quotes, which tells the user 42 from an amount."""
        return self.is_in(text) if self.everywhere else repr(self.name) in text

    def owns(self, row: Row) -> bool:
        return row.call.user == self.name

    def cleared(self, record: Call, forget: Collection[str] = ()) -> Call:
        """The record itself if the name is not in it. The user's own lose `forget` too."""
        is_own = record.user == self.name
        if not (is_own or self.everywhere):
            return record
        # Another user's name may hold this one, as team-a-lead holds team-a.
        other = "" if is_own else record.user or ""

        def shows(text: str | None) -> bool:
            if text and self.name in other:
                text = text.replace(other, "")
            return bool(text and self._word.search(text))

        # A feature and a tag's name are chosen for all users alike.
        free = FREE_TEXT if self.everywhere else ("key", "usage_note", "rejected_by")
        fields: dict[str, Any] = {f: ERASED for f in free if shows(getattr(record, f))}
        tags = {
            ERASED if self.everywhere and shows(name) else name: ERASED if shows(value) else value
            for name, value in record.tags.items()
        }
        if is_own:
            marks = pack_tombstones(
                [*read_tombstones(record), (user_hash(self.name), self.time_ms)]
            )
            fields |= {"user": ERASED, "session": record.session and ERASED, "marks": marks}
            return forget_dimensions(replace(record, tags=tags, prefixes=None, **fields), forget)
        return replace(record, tags=tags, **fields) if fields or tags != record.tags else record

    def rewritten(self, row: Row, forget: Collection[str]) -> Row:
        """The row without the name. It outranks any replay of the records as they were."""
        call, *records = (
            replace(self.cleared(record, forget), repriced=record.repriced + 1)
            for record in (row.call, *row.records)
        )
        return Row(call, tuple(records))

    def touches(self, row: Row) -> bool:
        return any(self.cleared(record) is not record for record in (row.call, *row.records))
