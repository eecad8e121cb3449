"""The demo's settings. Budgets are sized to the traffic, so they suit any date."""

from collections.abc import Sequence

from tokenbook.model.call import Call
from tokenbook.model.money import NANOS_PER_USD
from tokenbook.model.periods import DAY_MS

PILOT_FEATURE = "contract-analysis"

_SETTINGS = """\
# Commands run on this folder must not fetch real bills with the keys of whoever tries them.
[providers]
openai.admin_key_env = "TOKENBOOK_DEMO_ADMIN_KEY"
anthropic.admin_key_env = "TOKENBOOK_DEMO_ADMIN_KEY"

[dashboard]
currency = "KRW"
rate = 1400

[bodies]
store = true
max_kb = 4

[alerts]
spike_factor = 2
errors_minutes = 240

[[budgets]]
name = "company"
limit_usd = {company}
period = "month"

[[budgets]]
name = "contracts pilot"
limit_usd = {pilot}
period = "total"
where = {{ feature = "{pilot_feature}" }}
action = "block"

[[budgets]]
name = "code review"
limit_usd = 45
period = "week"
where = {{ feature = "code-review" }}
thresholds = [80, 100]

[[budgets]]
name = "each user"
limit_usd = 5
period = "day"
per = "user"
unless = {{ user = "" }}
thresholds = [100]
"""


def settings_text(calls: Sequence[Call], now_ms: int) -> str:
    recent = sum(call.cost_nanos or 0 for call in calls if call.time_ms > now_ms - 30 * DAY_MS)
    pilot = sum(call.cost_nanos or 0 for call in calls if call.feature == PILOT_FEATURE)
    return _SETTINGS.format(
        company=(recent // NANOS_PER_USD // 50 + 2) * 50,
        pilot=(pilot // NANOS_PER_USD // 5 + 2) * 5,
        pilot_feature=PILOT_FEATURE,
    )
