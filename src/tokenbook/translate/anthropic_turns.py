"""A message list as Anthropic's turns, with thinking blocks put back where they stood."""

import base64

from tokenbook.translate import call_ids
from tokenbook.translate.chat import CacheControl, Json
from tokenbook.translate.conversation import LOST_STATE, Call, Conversation
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.media import PDF, Media

THINKING = ("thinking", "redacted_thinking")
_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")


class Turns(Conversation):
    ASSISTANT = "assistant"
    _last_role = ""

    def text(self, text: str) -> list[Json]:
        return [{"type": "text", "text": text}] if text and not text.isspace() else []

    def check_media_from(self, role: str) -> None:
        if role == "assistant":
            raise Untranslatable("", "cannot be the assistant's for Anthropic. Make it a user's.")

    def media(self, media: Media) -> Json:
        if media.url[:3].lower() == "gs:":
            raise Untranslatable("", "is a gs: URL, which Anthropic cannot read. Send the data.")
        if media.url and (media.is_image or media.type in (PDF, "")):
            source = {"type": "url", "url": media.url}
        elif media.data and (media.type in _IMAGES or media.type == PDF):
            source = {"type": "base64", "media_type": media.type, "data": media.data}
        elif media.data and (media.type.startswith("text/") or media.type == "application/json"):
            source = {"type": "text", "media_type": "text/plain", "data": _decoded(media.data)}
        else:
            problem = "is not a JPEG, PNG, GIF, WebP, PDF or inline text, which Anthropic takes."
            raise Untranslatable("", f"{problem} Convert it, or use another provider.")
        if media.is_image:
            return {"type": "image", "source": source}
        titled = {"title": media.filename} if media.filename else {}
        return {"type": "document", "source": source, **titled}

    def mark(self, blocks: list[Json], marker: CacheControl) -> None:
        if blocks:
            blocks[-1]["cache_control"] = marker
        else:
            self.dropped.append("cache_control")

    def add(self, role: str, blocks: list[Json]) -> None:
        if role == self._last_role:
            self.turns[-1]["content"] += blocks
        else:
            self._last_role = role
            self.turns.append({"role": role, "content": blocks})

    def add_calls(self, blocks: list[Json], calls: list[Call]) -> list[Json]:
        uses: list[Json] = []
        leads: list[call_ids.Lead] = []
        for call in calls:
            uses.append(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            )
        try:
            for call in calls:
                leads.append(call_ids.lead_in(call.rider) if call.rider else [])
        except call_ids.Damaged:
            # Anthropic takes a turn with no thinking, but counts a part of it as an edit.
            self.dropped.append(LOST_STATE)
            leads = []
        if not any(leads):
            blocks += uses
        else:
            if self._last_role == "assistant" and calls[0] is self._calls[0]:
                # Some clients keep the text as a message of its own, but thinking must lead.
                blocks = self.turns.pop()["content"] + blocks
                self._last_role = ""
            blocks = self._interleaved(blocks, leads, uses)
        self.add("assistant", blocks)
        return blocks

    def _interleaved(
        self, texts: list[Json], leads: list[call_ids.Lead], uses: list[Json]
    ) -> list[Json]:
        lengths = [item for lead in leads for item in lead if isinstance(item, int)]
        # The client saw one string. Unless it has changed that, it is cut where it was joined.
        text = texts[0]["text"] if len(texts) == 1 and len(texts[0]) == 2 else None
        is_intact = text is not None and len(text) == sum(lengths)
        blocks: list[Json] = []
        start = 0
        for lead, use in zip(leads, uses, strict=True):
            for item in lead:
                if not isinstance(item, int):
                    blocks.append(item)
                elif text is not None and is_intact:
                    blocks += self.text(text[start : start + item])
                    start += item
            if use is uses[0] and not is_intact:
                blocks += texts
            blocks.append(use)
        return blocks

    def add_results(self, calls: list[Call]) -> None:
        results = []
        for call in calls:
            result: Json = {"type": "tool_result", "tool_use_id": call.id}
            if blocks := call.result:
                # A marker counts only on the result itself.
                for block in blocks:
                    if "cache_control" in block:
                        result["cache_control"] = block.pop("cache_control")
                is_text = len(blocks) == 1 and "text" in blocks[0]
                result["content"] = blocks[0]["text"] if is_text else blocks
            results.append(result)
        self.add("user", results)

    def forget_stale_thinking(self) -> None:
        """New models refuse thinking that was done under another system prompt."""
        for turn in self.turns[: self.turns_before_system]:
            kept = [block for block in turn["content"] if block.get("type") not in THINKING]
            if len(kept) < len(turn["content"]):
                turn["content"] = kept
                self.dropped.append(LOST_STATE)


def _decoded(data: str) -> str:
    try:
        return base64.b64decode("".join(data.split()), validate=True).decode()
    except ValueError:
        raise Untranslatable("", "is not UTF-8 text in base64. Encode it so.") from None
