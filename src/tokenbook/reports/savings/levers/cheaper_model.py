"""The same tokens at the rates of the maker's next smaller model."""

from tokenbook.model.usage import STANDARD_TIER
from tokenbook.reports.savings.levers.tiers import offers_tier
from tokenbook.reports.savings.plan import Change, Plan
from tokenbook.reports.savings.sheets import Sheet
from tokenbook.reports.savings.spend import TEXT_APIS, Spend

# Small models have smaller windows, and the price list does not give them.
_LONGEST_PROMPT = 200_000


def _smaller_sheet(sheet: Sheet) -> Sheet | None:
    for name in sheet.sheets.smaller_models(sheet.provider, sheet.model):
        smaller = sheet.for_model(name)
        if smaller.has_price:
            keeps_tier = sheet.tier == STANDARD_TIER or offers_tier(smaller, sheet.tier)
            return smaller if keeps_tier else smaller.on_tier(STANDARD_TIER)
    return None


def _on_smaller_model(call: Spend, plan: Plan) -> Plan | None:
    if call.api not in TEXT_APIS or plan.context_tokens > _LONGEST_PROMPT:
        return None
    memo = plan.sheet.memo
    if "smaller" not in memo:
        memo["smaller"] = _smaller_sheet(plan.sheet)
    return plan.moved_to(memo["smaller"]) if memo["smaller"] else None


CHEAPER_MODEL = Change(
    name="cheaper_model",
    title="Try the next smaller model",
    certainty="changes_answers",
    apply=_on_smaller_model,
    detail=lambda plan: plan.sheet.model,
    next_step=lambda provider, model, smaller: (
        f"Run a sample of these prompts on {smaller}, and compare the answers."
    ),
    assumptions=(
        "This compares prices, and says nothing of quality.",
        "The smaller model reads and writes as many tokens.",
    ),
)
