"""What an address can ask for."""

import re
from urllib.parse import unquote

from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field

from tokenbook.ledger.query import Filter
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.periods import load_zone
from tokenbook.reports.queries import parse_query
from tokenbook.services.context import AppContext
from tokenbook.web.scope import Scope

MOST_CONDITIONS = 500
LAST_30_DAYS = "29d"
DATES = "2026-12-20, 2026-12, today, yesterday, or 7d for seven days ago"


class Parameters(BaseModel):
    # A misspelt filter that was ignored would give a wrong total.
    model_config = ConfigDict(extra="forbid")

    currency: str | None = Field(None, description="What a page shows. JSON is always in USD.")


class Selection(Parameters):
    """The options that choose calls, as the commands have them."""

    since: str | None = Field(None, description=f"The first day: {DATES}. Empty is all time.")
    until: str | None = Field(None, description="The last day, included.")
    where: list[str] = Field(
        [],
        max_length=MOST_CONDITIONS,
        description="FIELD=VALUE keeps calls, != leaves them out, and no value means untagged.",
    )
    end_ms: int | None = Field(
        None, ge=0, le=2**43, description="Only calls before this Unix time."
    )
    tz: str | None = Field(None, description="Whose midnight cuts the days.")

    @property
    def usual_since(self) -> str | None:
        """Where the period begins if the address names neither end."""
        return None

    @property
    def first_day(self) -> str | None:
        return self.usual_since if self.since is None and not self.until else self.since

    def scope(self, books: AppContext) -> Scope:
        home_zone = books.prices.settings.zone
        zone = load_zone(self.tz) if self.tz else home_zone
        # "The last 30 days" ends today, though a wrong clock has dated some call later.
        is_to_today = re.fullmatch(r"today|\d+d", self.first_day or "")
        until = self.until or ("today" if is_to_today else None)
        query = parse_query(zone, since=self.first_day, until=until)
        values: dict[tuple[str, bool], list[str]] = {}
        for condition in self.where:
            (checked,) = parse_query(zone, where=[condition]).where
            # Not tidied as typed text is: a link must find a tag that ends in a space.
            has_form = checked.dimension in (*PERIOD_DIMENSIONS, "usage_status", "cost_status")
            value = checked.values[0] if has_form else condition.partition("=")[2]
            values.setdefault((unquote(checked.dimension), checked.exclude), []).append(value)
        where = (Filter(name, tuple(found), exclude) for (name, exclude), found in values.items())
        return Scope(replace(query, where=tuple(where), end_ms=self.end_ms), home_zone)
