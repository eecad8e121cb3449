"""Prompts that begin as a recent one did, and paid the full rate for it."""

import msgspec

from tokenbook.model.periods import HOUR_MS
from tokenbook.model.prefixes import prefix_hashes, shared_tokens
from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.reports.savings.cache_rules import cache_rule
from tokenbook.reports.savings.plan import Change, Plan
from tokenbook.reports.savings.recent import Recent
from tokenbook.reports.savings.spend import TEXT_APIS, Spend

# A prefix's length is only known to about 12%, so a call that cached this much of it has it all.
_ALL_PERCENT = 80


class _Prefix(msgspec.Struct, gc=False):
    last_sender: Spend
    # Calls that are sent together all miss: an entry is there once the first answer begins.
    ready_ms: int


class PrefixWatch:
    def __init__(self) -> None:
        self._sent: Recent[tuple[str, str, str | None, bytes], _Prefix] = Recent()

    def see(self, call: Spend) -> None:
        if not (call.prefixes and call.input_tokens and call.api in TEXT_APIS):
            return
        rule = cache_rule(call.provider, call.model)
        if rule is None or call.input_tokens < rule.least_tokens:
            return
        now_ms = call.time_ms
        ready_ms = now_ms + (call.first_token_ms or call.latency_ms or 0)
        sent = held = None
        for depth, mark in enumerate(prefix_hashes(call.prefixes), 1):
            key = call.provider, call.account, call.model, mark
            prefix = self._sent.get(key, now_ms)
            first_ready_ms = ready_ms
            if prefix:
                sent = depth, prefix.last_sender
                if now_ms - prefix.last_sender.time_ms <= rule.lifetime_ms:
                    first_ready_ms = min(prefix.ready_ms, ready_ms)
                    held = sent if prefix.ready_ms <= now_ms else held
            self._sent.put(key, _Prefix(call, first_ready_ms), now_ms, HOUR_MS)
        if sent:
            call.marked_tokens = _shared(call, *sent)
            sent[1].marked_tokens = max(sent[1].marked_tokens, call.marked_tokens)
        if held:
            call.readable_tokens = min(_shared(call, *held), call.marked_tokens)


def _shared(call: Spend, depth: int, earlier: Spend) -> int:
    return min(
        shared_tokens(c.prefixes or b"", depth, c.input_tokens or 0) for c in (call, earlier)
    )


def _cached(call: Spend, plan: Plan) -> Plan | None:
    """Dearer than before for a call that would only have written the cache."""
    rule = plan.sheet.cache_rule
    if not call.marked_tokens or rule is None:
        return None
    counts = plan.counts
    plain = counts.get("input", 0)
    cached = sum([count for kind, count in counts.items() if kind.startswith("cache_")])

    def is_missed(tokens: int) -> bool:
        return tokens >= rule.least_tokens and cached * 100 < tokens * _ALL_PERCENT

    if not is_missed(call.marked_tokens):
        return None
    read = min(call.readable_tokens - cached, plain) if is_missed(call.readable_tokens) else 0
    written = min(call.marked_tokens - cached, plain) - read if rule.has_write_fee else 0
    if not (read or written):
        return None
    moved = {"input": -read - written, "cache_read": read, "cache_write": written}
    return plan.changed(counts | {kind: counts.get(kind, 0) + n for kind, n in moved.items()})


def _step(provider: str, model: str, detail: str | None) -> str:
    if provider == "anthropic" or "claude" in model:
        return 'Add cache_control: {"type": "ephemeral"} to the last block that repeats.'
    if provider in GOOGLE_HOSTS:
        return (
            "Gemini's implicit cache missed these. Send like prompts close together, or keep "
            "the shared text in an explicit cache, whose storage is billed on top."
        )
    rule = cache_rule(provider, model)
    mark = ", and a prompt_cache_breakpoint after it" if rule and rule.has_write_fee else ""
    return f"Give requests that share a prefix the same prompt_cache_key{mark}."


PREFIXES = Change(
    name="prefixes",
    title="Cache the prefixes that repeat",
    certainty="guess",
    apply=_cached,
    next_step=_step,
    assumptions=(
        "A prefix of the model's least cacheable size hits if sent within the cache's lifetime.",
        "Write fees are taken off for every miss on a prefix that recurs within an hour.",
        "Prefixes are measured in bytes by keyed hashes, to about 12%.",
    ),
)
