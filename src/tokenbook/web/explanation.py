"""What `tokenbook explain` answers, with a link from each figure."""

from datetime import date, datetime

from pydantic import Field

from tokenbook.model.money import usd
from tokenbook.render.explain import main_reason
from tokenbook.reports import explain as explaining
from tokenbook.reports.comparison import PeriodComparison
from tokenbook.services.context import AppContext
from tokenbook.web.schemas import Amount, Answer, Figures, Link
from tokenbook.web.scope import Scope


class ComparedPeriod(Figures):
    since: date
    until: date
    cut_at: datetime | None = Field(description="Where it ends inside its last day.")


class ChangePart(Answer):
    name: str
    title: str
    change_usd: Amount
    details: dict[str, Amount]


class Driver(Answer):
    name: str | None
    before_usd: Amount | None
    after_usd: Amount | None
    change_usd: Amount
    not_priced_calls: int
    parts: dict[str, Amount] = {}
    mostly: str
    before_link: Link
    after_link: Link


class Drivers(Answer):
    largest: list[Driver]
    rest_change_usd: Amount


class Explanation(Answer):
    before: ComparedPeriod
    after: ComparedPeriod
    change_usd: Amount
    parts: list[ChangePart] = Field(description="They add up to `change_usd`.")
    drivers: dict[str, Drivers] = Field(description="By feature, user and model.")
    notes: list[str]


def explanation(books: AppContext, comparison: PeriodComparison) -> Explanation:
    found, zone = (
        explaining.explain(books.store, books.prices, comparison),
        books.prices.settings.zone,
    )
    before, after = Scope(found.before.query, zone), Scope(found.after.query, zone)
    return Explanation(
        before=ComparedPeriod(**found.before.to_json(), link=before.link()),
        after=ComparedPeriod(**found.after.to_json(), link=after.link()),
        change_usd=usd(found.change_nanos),
        parts=[ChangePart(**part.to_json()) for part in found.parts],
        drivers={
            dimension: Drivers(
                largest=[
                    Driver(
                        **driver.to_json(),
                        mostly=main_reason(driver),
                        before_link=before.only(dimension, driver.name).link(),
                        after_link=after.only(dimension, driver.name).link(),
                    )
                    for driver in drivers
                ],
                rest_change_usd=usd(found.rest_nanos(drivers)),
            )
            for dimension, drivers in found.drivers.items()
        },
        notes=found.notes,
    )
