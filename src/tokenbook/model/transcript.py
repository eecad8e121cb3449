"""A call's prompt and answer as they are stored and shown. Every string is untrusted text."""

from bisect import bisect_right
from typing import Literal

import msgspec
from msgspec.structs import replace

TurnKind = Literal["text", "reasoning", "tools", "tool_call", "tool_result", "media", "error"]
OMISSION = "\n[… left out …]\n"
# A turn that has less room than this says too little to be worth its place.
_BYTES_PER_TURN = 400


class Turn(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    # system, user, assistant or tool.
    role: str
    kind: TurnKind
    text: str
    # The tool's, where the provider gives it.
    name: str | None = None

    @property
    def heading(self) -> str:
        kind = None if self.kind == "text" else self.kind.replace("_", " ")
        return ", ".join(filter(None, (self.role, kind, self.name)))


class Transcript(msgspec.Struct, frozen=True, gc=False):
    prompt: list[Turn]
    answer: list[Turn]
    # Text was left out to stay within the size cap.
    is_shortened: bool = False
    # The reply did not come whole, or could not all be read.
    is_cut: bool = False

    @property
    def notes(self) -> list[str]:
        """What a reader must be told beside the turns."""
        said = {
            "Some text was left out to stay within max_kb under [bodies].": self.is_shortened,
            "The answer is incomplete.": self.is_cut,
        }
        return [note for note, applies in said.items() if applies]

    def shortened_to(self, max_bytes: int) -> "Transcript":
        """At most that long as JSON. The longest turns, and then histories, lose their middles."""
        if _size(self) <= max_bytes:
            return self
        most_turns = max_bytes // _BYTES_PER_TURN
        answer = _without_middle(self.answer, most_turns // 2)
        prompt = _without_middle(self.prompt, most_turns - len(answer))

        def clipped(length: int) -> Transcript:
            sides = ([_clip(turn, length) for turn in side] for side in (prompt, answer))
            return Transcript(next(sides), next(sides), True, self.is_cut)

        fitting = bisect_right(range(max_bytes), max_bytes, key=lambda n: _size(clipped(n)))
        return clipped(max(fitting - 1, 0))


def _size(transcript: Transcript) -> int:
    return len(msgspec.json.encode(transcript))


def _without_middle(turns: list[Turn], most: int) -> list[Turn]:
    if len(turns) <= most:
        return turns
    if most < 3:
        return turns[-most:]
    first = most // 3
    gap = Turn("system", "text", OMISSION.strip())
    return [*turns[:first], gap, *turns[first + 1 - most :]]


def _clip(turn: Turn, length: int) -> Turn:
    text, half = turn.text, length // 2
    if len(text) <= length + len(OMISSION):
        return turn
    return replace(turn, text=text[:half] + OMISSION + text[len(text) - half :])
