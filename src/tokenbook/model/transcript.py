"""A call's prompt and response as they are stored and shown. Every string is untrusted text."""

from bisect import bisect_right
from typing import Literal

import msgspec
from msgspec.structs import replace

TurnKind = Literal["text", "reasoning", "tools", "tool_call", "tool_result", "media", "error"]
OMISSION = "\n[… left out …]\n"
# With less room than this for each turn, whole turns are dropped instead of shortened.
_BYTES_PER_TURN = 400


class Turn(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One part of a conversation."""

    # One of system, user, assistant and tool.
    role: str
    kind: TurnKind
    text: str
    # The tool's name, if the provider gives it.
    name: str | None = None

    @property
    def heading(self) -> str:
        kind = None if self.kind == "text" else self.kind.replace("_", " ")
        return ", ".join(filter(None, (self.role, kind, self.name)))


class Transcript(msgspec.Struct, frozen=True, gc=False):
    """The turns of a call's prompt and of its response."""

    prompt: list[Turn]
    answer: list[Turn]
    # Text was left out to stay within the size cap.
    is_shortened: bool = False
    # The response was interrupted, or part of it could not be read.
    is_cut: bool = False

    @property
    def notes(self) -> list[str]:
        """The warnings to show with the turns."""
        notes = {
            "Some text was left out to stay within max_kb under [bodies].": self.is_shortened,
            "The response is incomplete.": self.is_cut,
        }
        return [note for note, applies in notes.items() if applies]

    def shortened_to(self, max_bytes: int) -> "Transcript":
        """Fit it into `max_bytes` of JSON, by cutting the middle of long histories and turns."""
        if _size(self) <= max_bytes:
            return self
        max_turns = max_bytes // _BYTES_PER_TURN
        answer = _without_middle(self.answer, max_turns // 2)
        prompt = _without_middle(self.prompt, max_turns - len(answer))

        def clipped(length: int) -> Transcript:
            sides = ([_clip(turn, length) for turn in side] for side in (prompt, answer))
            return Transcript(next(sides), next(sides), True, self.is_cut)

        fitting = bisect_right(range(max_bytes), max_bytes, key=lambda n: _size(clipped(n)))
        return clipped(max(fitting - 1, 0))


def _size(transcript: Transcript) -> int:
    return len(msgspec.json.encode(transcript))


def _without_middle(turns: list[Turn], limit: int) -> list[Turn]:
    if len(turns) <= limit:
        return turns
    if limit < 3:
        return turns[-limit:]
    first = limit // 3
    gap = Turn("system", "text", OMISSION.strip())
    return [*turns[:first], gap, *turns[first + 1 - limit :]]


def _clip(turn: Turn, length: int) -> Turn:
    text, half = turn.text, length // 2
    if len(text) <= length + len(OMISSION):
        return turn
    return replace(turn, text=text[:half] + OMISSION + text[len(text) - half :])
