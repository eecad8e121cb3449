"""Calls that nobody seems to wait for, on a tier that is slower and cheaper."""

from tokenbook.model.usage import STANDARD_TIER
from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.reports.savings.plan import Change, Plan, priced
from tokenbook.reports.savings.sheets import Sheet
from tokenbook.reports.savings.spend import TEXT_APIS, Spend

_DEFERRABLE_APIS = TEXT_APIS | {"embeddings"}
_AWAITS_A_TOOL = frozenset(("tool_calls", "function_call", "tool_use", "pause_turn"))
# Flex comes first, so that it wins a tie: it takes one parameter, and a batch takes new code.
_HOSTS = {
    "flex": ("openai", *GOOGLE_HOSTS),
    "batch": ("openai", "anthropic", *GOOGLE_HOSTS, "bedrock", "mistral", "groq"),
}


def offers_tier(sheet: Sheet, tier: str) -> bool:
    """A host that borrows another's price list, as Azure does, may not have that list's tiers."""
    is_own = sheet.card is not None and sheet.card.configured and sheet.provider != "anthropic"
    return sheet.lists_tier(tier) and (is_own or sheet.provider in _HOSTS.get(tier, ()))


def _deferred(call: Spend, plan: Plan) -> Plan | None:
    sheet = plan.sheet
    is_awaited = call.first_token_ms is not None or call.session
    if is_awaited or call.finish_reason in _AWAITS_A_TOOL or call.api not in _DEFERRABLE_APIS:
        return None
    if sheet.tier != STANDARD_TIER or call.completion_window:
        return None
    if "tiers" not in sheet.memo:
        sheet.memo["tiers"] = [sheet.on_tier(tier) for tier in _HOSTS if offers_tier(sheet, tier)]
    best = plan
    for other in sheet.memo["tiers"]:
        moved = priced(other, plan.counts, plan.context_tokens)
        if moved and moved.nanos < best.nanos:
            best = moved
    return best


def _step(provider: str, model: str, tier: str | None) -> str:
    if tier == "batch":
        return "Send these through the provider's batch API, which answers within a day."
    if provider == "vertex":
        return "Send the header X-Vertex-AI-LLM-Shared-Request-Type: flex, with a long timeout."
    return 'Set service_tier to "flex", with a long timeout and a retry for when it is busy.'


TIERS = Change(
    name="batch_or_flex",
    title="Move work that can wait to batch or flex",
    certainty="guess",
    apply=_deferred,
    detail=lambda plan: plan.sheet.tier,
    next_step=_step,
    assumptions=(
        "A call can wait if it was not streamed, has no session and asked for no tool.",
        "The cache hits as often on the slower tier.",
    ),
)
