"""Own limits, anchors and credit, on each store and each kind of counters, with a set clock.

Two enforcers take the calls in turn. The budget is $2 a month, and a call may cost $1.
"""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import date, datetime
from decimal import Decimal
from itertools import cycle
from types import SimpleNamespace

import pytest

from tests.budgets.test_enforcer import DOLLAR, Caller, ended, record, store_calls
from tests.support.budgets import budget
from tests.support.valkey import ValkeyServer
from tokenbook.alerts.check import check_alerts
from tokenbook.budgets import ranking, sync, terms_sync
from tokenbook.budgets.ranking import fullest_status
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.status import budget_status
from tokenbook.keys.key import VirtualKey
from tokenbook.ledger.query import Filter
from tokenbook.model import periods
from tokenbook.model.errors import Conflict, InputError, NotFound
from tokenbook.model.periods import DAY_MS, HOUR_MS, to_ms
from tokenbook.reports.status import budget_uses
from tokenbook.services import allowances, definitions
from tokenbook.services.admin import open_admin
from tokenbook.services.budgets import list_budgets, release_assumed_spend
from tokenbook.services.context import open_context
from tokenbook.services.prune import erase

PLAN = budget("plan", 2, per='"user"', thresholds="[100]")
SETUPS = ["files", "valkey", "clickhouse", "clickhouse and files"]
everywhere = pytest.mark.parametrize(
    "shop",
    [SETUPS[0], *(pytest.param(s, marks=pytest.mark.system) for s in SETUPS[1:])],
    indirect=True,
)


def ms(text):
    return to_ms(datetime.fromisoformat(f"{text}+00:00" if "T" in text else f"{text}T12:00+00:00"))


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with ValkeyServer(tmp_path_factory.mktemp("valkey")) as server:
        yield server


class Shop:
    """Its methods make a change as the admin API does, and then let the counters sync."""

    def __init__(self, homes, clock):
        self.homes, self.clock, self.callers = homes, clock, [*map(Caller, homes)]
        self._turns = cycle(self.callers)
        self.sync()

    def sync(self, at=None):
        self.clock.ms = ms(at) if at else self.clock.ms + 2000
        for caller in self.callers:
            caller.ingest()
        for caller in self.callers:
            caller.enforcer.refresh()

    def ask(self, use_case, *arguments):
        with open_admin(self.homes[0]) as context:
            return use_case(context, "plan", *arguments)

    def change(self, use_case, *arguments):
        self.sync()  # Until the other proxy has stored its calls, they show as held.
        self.clock.ms += 1
        result = self.ask(use_case, *arguments)
        self.sync()
        return result

    def set(self, user="ann", **fields):
        return self.change(allowances.put_allowance, user, fields)

    def top_up(self, credit_id, amount, expires=None, user="ann"):
        fields = {"amount_usd": str(amount), "expires": expires}
        return self.change(allowances.put_credit, user, credit_id, fields)

    def balance(self, user="ann"):
        self.sync()
        return self.ask(allowances.get_allowance, user)

    def figures(self, user="ann"):
        balance = self.balance(user)
        return balance.spent_usd, balance.credit_usd, balance.remaining_usd

    def credits(self):
        self.sync()
        found = self.ask(allowances.list_credits, "ann", "", 100).credits
        return {credit.id: (credit.used_usd, credit.remaining_usd) for credit in found}

    def call(self, user="ann"):
        self.clock.ms += 1
        return next(self._turns).call(user=user)

    def spend(self, calls, user="ann"):
        assert [self.call(user) for _ in range(calls)] == [200] * calls

    def spend_all(self, user="ann"):
        """How many more calls are admitted."""
        admitted = next(number for number in range(40) if self.call(user) != 200)
        assert [self.call(user) for _ in self.callers] == [402, 402]
        return admitted

    def store(self, at, dollars, user="ann"):
        call = ended(record(ms(at), user=user), int(dollars * DOLLAR))
        store_calls(self.homes[-1], call)
        self.sync()
        return call


@pytest.fixture
def shop(request, home, monkeypatch):
    setup, homes = getattr(request, "param", "files"), [home, home]
    servers = 'counters = "local"\n' if setup == "clickhouse and files" else ""
    if setup in ("valkey", "clickhouse"):
        server = request.getfixturevalue("valkey")
        server.empty()
        servers = server.setting
    if "clickhouse" in setup:
        servers += f'store = "{request.getfixturevalue("clickhouse").new_url()}"\n'
    file = home / "tokenbook.toml"
    file.write_text(servers + file.read_text() + PLAN)
    if setup == "clickhouse":
        homes[1] = shutil.copytree(home, home.with_name("other"))
    clock = SimpleNamespace(ms=ms("2031-01-10"))
    monkeypatch.setattr(periods, "time", SimpleNamespace(time_ns=lambda: clock.ms * 10**6))
    for module, name in [(sync, "_PAUSE_FACTOR"), (terms_sync, "_PAUSE_FACTOR")]:
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(sync, "GRACE_SECONDS", 0)
    with ExitStack() as stack:
        found = Shop(homes, clock)
        for caller in found.callers:
            stack.enter_context(closing(caller.enforcer))
        yield found


@everywhere
def test_an_upgrade_and_a_downgrade_keep_the_period_and_what_was_spent(shop):
    shop.set(anchor="2030-06-05")
    shop.set("bob", limit_usd="1")
    assert [shop.spend_all(user) for user in ("ann", "bob", "nobody-set-up")] == [2, 1, 2]
    for user, resets in ("ann", date(2031, 2, 5)), ("nobody-set-up", date(2031, 2, 1)):
        upgraded = shop.set(user, limit_usd="6")
        assert (upgraded.spent_usd, upgraded.remaining_usd) == (2, 4)
        assert upgraded.resets_at.date() == resets
        shop.spend(2, user)
        shop.set(user, limit_usd="3")
        assert (shop.figures(user), shop.spend_all(user)) == ((4, 0, -1), 0)
        shop.set(user, limit_usd="5")
        assert shop.spend_all(user) == 1
    shop.change(allowances.delete_allowance, "bob")
    assert shop.spend_all("bob") == 1


@everywhere
def test_an_anchor_on_the_31st_falls_on_a_short_months_last_day_and_returns(shop):
    shop.set(anchor="2030-12-31")
    assert shop.spend_all() == 2
    for last_minute, first_day, resets in [
        ("2031-01-30T23:59", "2031-01-31", "2031-02-28"),
        ("2031-02-27T23:59", "2031-02-28", "2031-03-31"),
        ("2031-03-30T23:59", "2031-03-31", "2031-04-30"),
    ]:
        shop.sync(last_minute)
        assert shop.call() == 402
        shop.clock.ms = ms(f"{first_day}T00:00")  # With no sync in between.
        assert shop.spend_all() == 2
        balance = shop.balance()
        assert (str(balance.since), str(balance.resets_at.date())) == (first_day, resets)


@everywhere
def test_credit_is_used_after_the_limit_soonest_expiry_first_and_carries_over(shop):
    shop.top_up("lasting", 3)
    shop.top_up("soon", 2, "2031-02-15")
    shop.spend(3)
    assert (shop.figures(), shop.credits()) == ((3, 4, 4), {"lasting": (0, 3), "soon": (1, 1)})
    shop.sync("2031-02-15T23:58")
    assert shop.figures() == (0, 4, 6)
    shop.sync("2031-02-16T00:00")
    assert (shop.figures(), shop.spend_all()) == ((0, 3, 5), 5)
    assert shop.credits() == {"lasting": (3, 0), "soon": (1, 0)}
    shop.sync("2031-03-01")
    assert shop.spend_all() == 2


@everywhere
def test_a_call_in_flight_draws_on_the_credit_that_expires_meanwhile(shop):
    shop.spend(2)
    shop.top_up("trial", 3, "2031-01-10T12:05:00Z")
    shop.top_up("paid", 2)
    start = shop.callers[0].begin(user="ann")
    assert shop.balance().held_usd == 1
    shop.sync("2031-01-10T12:05")
    shop.spend(1)
    shop.callers[0].end(start)
    assert (shop.figures(), shop.credits()) == ((4, 1, 1), {"trial": (1, 0), "paid": (1, 1)})
    assert shop.spend_all() == 1


@everywhere
def test_a_repeated_top_up_adds_nothing(shop):
    shop.top_up("payment-1", 2)
    assert shop.spend_all() == 4
    with open_admin(shop.homes[0]) as context:
        last = context.changes.last()
    assert shop.top_up("payment-1", "2.00").remaining_usd == 0
    with open_admin(shop.homes[1]) as context:
        assert context.changes.last() == last
    assert shop.spend_all() == 0
    shop.top_up("payment-2", 2)
    assert shop.spend_all() == 2


@everywhere
def test_a_late_call_counts_in_its_own_period_and_draws_on_the_credit_of_its_time(shop):
    shop.set(anchor="2030-12-15")
    shop.top_up("paid", 4)
    shop.spend(1)
    shop.sync("2031-01-20")
    assert shop.figures() == (0, 4, 6)
    shop.store("2031-01-14", 3)  # $1 of that period's limit was left.
    assert (shop.figures(), shop.spend_all()) == ((0, 2, 4), 4)


@everywhere
def test_a_call_that_is_in_flight_when_terms_are_first_set_still_counts(shop):
    start = shop.callers[0].begin(user="ann")
    shop.top_up("paid", 1)
    shop.spend(2)
    assert shop.call() == 429
    shop.callers[0].end(start)
    assert (shop.spend_all(), shop.figures()) == (0, (3, 0, 0))


@everywhere
def test_200_concurrent_calls_never_pass_limit_plus_credit(shop):
    shop.set(limit_usd="20", anchor="2031-01-03")
    shop.top_up("paid", 17)
    with ThreadPoolExecutor(200) as pool:
        statuses = [*pool.map(lambda n: shop.callers[n % 2].call(user="ann"), range(200))]
    assert set(statuses) <= {200, 402, 429, 503}
    assert statuses.count(200) + shop.spend_all() == 37
    assert shop.figures() == (37, 0, 0)


@everywhere
def test_random_changes_and_calls_agree_with_a_simple_account(shop):
    """The account draws on credit at each call. Limits change only before a month's first call."""
    dice, limit, used, month, credits = random.Random(7), 2, 0, 1, {}
    for number in range(20):
        shop.clock.ms += dice.choice([HOUR_MS, DAY_MS, 9 * DAY_MS])
        shop.sync()
        now = periods.from_ms(shop.clock.ms)
        if now.month != month:
            month, used, limit = now.month, 0, dice.randrange(4)
            shop.set(limit_usd=limit)
        if dice.random() < 0.4:
            amount, expires_ms = dice.randint(1, 4), shop.clock.ms + dice.randint(1, 50) * DAY_MS
            shop.top_up(f"c{number}", amount, periods.from_ms(expires_ms - 60_000).isoformat())
            credits[expires_ms - 60_000] = amount
        for _ in range(dice.randrange(4)):
            usable = sorted(end for end, left in credits.items() if left and end > shop.clock.ms)
            assert shop.call() == (200 if used < limit or usable else 402)
            if used < limit:
                used += 1
            elif usable:
                credits[usable[0]] -= 1
        left = sum(amount for end, amount in credits.items() if end > shop.clock.ms)
        assert shop.figures()[1:] == (left, limit - used + left), number


def test_a_downgrade_takes_no_credit_for_what_the_higher_limit_covered(shop):
    shop.set(limit_usd="5")
    shop.top_up("paid", 2)
    shop.spend(4)
    shop.set(limit_usd="1")
    assert (shop.figures(), shop.spend_all()) == ((4, 2, 2), 2)


def test_a_new_default_limit_does_not_rewrite_the_credit_of_earlier_periods(shop):
    shop.top_up("paid", 3)
    shop.spend(3)
    shop.sync("2031-02-10")
    file = shop.homes[0] / "tokenbook.toml"
    file.write_text(file.read_text().replace("limit_usd = 2", "limit_usd = 0.0"))
    shop.callers[:] = [Caller(shop.homes[0])]
    with closing(shop.callers[0].enforcer):
        assert shop.figures() == (0, 2, 2)


def test_released_spend_gives_its_credit_back(shop):
    shop.spend(2)
    shop.top_up("paid", 1)
    caller = shop.callers[0]
    start = caller.begin(user="ann")
    caller.end(start, None, usage_status="missing", cost_status="unknown")
    assert (shop.balance().assumed_usd, shop.call()) == (1, 402)
    with open_context(shop.homes[0]) as context:
        release_assumed_spend(context, "plan", "ann", None)
    assert (shop.figures(), shop.spend_all()) == ((2, 1, 1), 1)


def test_removing_a_credit_takes_back_only_what_is_left(shop):
    shop.top_up("paid", 3)
    shop.spend(3)
    assert shop.change(allowances.delete_credit, "ann", "paid").deleted
    assert not shop.change(allowances.delete_credit, "ann", "paid").deleted
    assert (shop.figures(), shop.credits(), shop.spend_all()) == ((3, 0, 0), {}, 0)


def test_a_change_is_in_force_for_a_tracked_program_when_it_returns(shop):
    assert shop.spend_all() == 2
    shop.ask(allowances.put_allowance, "ann", {"limit_usd": "3"})
    assert shop.spend_all() == 1


def test_deleting_a_budget_deletes_its_allowances_and_credit(shop):
    fields = {"limit_usd": "1", "period": "month", "per": "user"}
    with open_admin(shop.homes[0]) as context:
        definitions.put_budget(context, "trial", fields)
    with open_admin(shop.homes[0]) as context:
        allowances.put_allowance(context, "trial", "ann", {"limit_usd": "9"})
        allowances.put_credit(context, "trial", "ann", "gift", {"amount_usd": "5"})
        definitions.delete_budget(context, "trial")
        definitions.put_budget(context, "trial", fields)
        assert allowances.get_allowance(context, "trial", "ann").remaining_usd == 1
        allowances.put_credit(context, "trial", "ann", "gift", {"amount_usd": "5"})
        assert allowances.get_allowance(context, "trial", "ann").remaining_usd == 6


def test_pages_list_each_allowance_with_terms_or_credit_once(shop):
    users = ["a", "a-b", "a/b", "a%2Fb", "a0", "b c", "김"]
    for number, user in enumerate(users):
        if number % 3:
            shop.top_up("one", 1, user=user)
            shop.top_up("two/2", 1, user=user)
        if number % 2 == 0 or number == 3:
            shop.set(user, limit_usd="1")
    listed, after = [], ""
    while after is not None:
        page = shop.ask(allowances.list_allowances, after, 2)
        listed, after = listed + [each.value for each in page.allowances], page.next
    assert sorted(listed) == sorted(users)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limit_usd": "-1"}, "limit_usd: an amount is from 0"),
        ({"limit_usd": "NaN"}, "limit_usd: an amount is from 0"),
        ({"limit_usd": "1e999999999"}, "limit_usd: an amount is from 0"),
        ({"limit_usd": True}, "limit_usd: Expected"),
        ({"limit": "1"}, "limit_usd"),
        ({"anchor": "2031-02-30"}, "anchor: Invalid"),
        ({"amount_usd": "1", "expires": "soon"}, "expires: 'soon' is not"),
        ({"amount_usd": "1", "expires": "9999-12-31"}, "before 2200"),
        ({"amount_usd": "-1"}, "amount_usd: an amount"),
        ({"expires": "2031-05-01"}, "amount_usd"),
    ],
)
def test_a_bad_field_is_named_and_nothing_changes(shop, fields, message):
    is_credit = fields.keys() & {"amount_usd", "expires"}
    use_case = (allowances.put_credit, "ann", "c") if is_credit else (allowances.put_allowance, "a")
    with pytest.raises(InputError, match=message):
        shop.ask(*use_case, fields)
    with open_admin(shop.homes[0]) as context:
        assert context.changes.last() is None


def test_a_budget_that_is_misspelt_or_has_no_per_is_an_error(shop):
    with open_admin(shop.homes[0]) as context:
        definitions.put_budget(context, "all", {"limit_usd": "1", "period": "day"})
    with open_admin(shop.homes[0]) as context:
        with pytest.raises(NotFound, match="'plan'"):
            allowances.put_allowance(context, "plna", "ann", {"limit_usd": "1"})
        with pytest.raises(Conflict, match="has no `per`"):
            allowances.put_allowance(context, "all", "ann", {"limit_usd": "1"})


def test_alerts_and_status_use_each_allowances_own_terms(shop):
    shop.set("big", limit_usd="10")
    shop.set("small", limit_usd="1", anchor="2031-01-07")
    shop.top_up("paid", 6)
    for user, calls in ("big", 3), ("ann", 3), ("small", 1):
        shop.spend(calls, user)
    assert shop.call("small") == 402
    with open_context(shop.homes[0]) as context:
        raised = check_alerts(context.home, context.store, context.prices, shop.clock.ms).raised
        (use,) = budget_uses(context.store, context.settings, shop.clock.ms)
    assert (use.limit_usd, use.used_percent) == (1, 100)
    assert len(raised) == 2
    for alert in raised:
        assert "'small'" in alert.title and "$1.00 of $1.00 used" in alert.body
        assert "resets at 2031-02-07" in alert.body


def test_budgets_lists_rejected_allowances_first_and_filters_them(shop):
    shop.set("tiny", limit_usd="0.5")
    shop.spend(2, "full")
    shop.spend(1, "half")
    shop.callers[0].call(user="searcher", feature="search")
    shop.store("2031-01-09", Decimal("1.5"), "blocked")
    assert [shop.call(user) for user in ("blocked", "blocked", "tiny")] == [402] * 3

    def listed(*where):
        with open_context(shop.homes[0]) as context:
            found = list_budgets(context, where).budgets
        return [(each.value, each.rejected_calls) for usage in found for each in usage.allowances]

    assert listed()[:3] == [("blocked", 2), ("tiny", 1), ("full", 0)]
    assert listed(Filter("user", ("half", "new"))) == [("half", 0), ("new", 0)]
    assert listed(Filter("feature", ("search",))) == [("searcher", 0)]
    assert listed(Filter("feature", ("none",))) == []
    shop.set("blocked", limit_usd="9")
    assert listed()[:2] == [("tiny", 1), ("full", 0)]


@pytest.mark.parametrize(
    "shop", ["files", pytest.param("valkey", marks=pytest.mark.system)], indirect=True
)
def test_calls_and_changes_go_on_during_a_full_recount_and_are_counted(shop, monkeypatch):
    for user in "ann", "bob", "cy":
        shop.top_up("first", 3, user=user)
    with open_context(shop.homes[0]) as context, context.store.writing():
        context.store.spend_changes.stop()  # As pruning does.
    read, reads_of_all = terms_sync._read_terms, []

    def read_while_others_write(store, scope, values, *arguments):
        found = read(store, scope, values, *arguments)
        if values is None:
            reads_of_all.append(scope)
            assert shop.callers[1].call(user="cy") == 200
            store_calls(shop.homes[0], ended(record(user="ann"), 4 * DOLLAR))
            shop.ask(allowances.put_allowance, "bob", {"limit_usd": "4"})
        return found

    monkeypatch.setattr(terms_sync, "_read_terms", read_while_others_write)
    shop.sync()
    assert len(reads_of_all) == 1
    assert [shop.spend_all(user) for user in ("ann", "bob", "cy")] == [2 + 3 - 4, 4 + 3, 2 + 3 - 1]


@everywhere
def test_erasing_a_customer_leaves_the_name_in_no_allowance_credit_counter_or_log(shop):
    name = "ann.lee@example.com"
    for user in name, "bob":
        shop.set(user, limit_usd="3", anchor="2030-06-05")
        shop.top_up(f"order-of-{user}", 2, user=user)
        shop.spend(2, user)
    by_feature = budget("by-feature", 9, per='"feature"', unless='{ user = "nobody" }')
    for home in set(shop.homes):
        (home / "tokenbook.toml").write_text((home / "tokenbook.toml").read_text() + by_feature)
    shop.balance(name)  # This makes the ledger keep totals by feature and user too.

    def places_with(text):
        with open_admin(shop.homes[0]) as context:
            stored = {"log": repr([*context.changes.entries()]).encode()}
            if context.settings.counters_service:
                with closing(sync.open_counters(context.home, context.settings)) as counters:
                    hashes = map(counters._scan, ("tokenbook:figures", "tokenbook:holds"))
                    stored["valkey"] = repr([*hashes]).encode()
        stored |= {f.name: f.read_bytes() for f in shop.homes[0].rglob("*") if f.is_file()}
        return {place for place, content in stored.items() if text.encode() in content}

    assert places_with(name) & {"valkey", "holds.db", "holds.db-wal"}
    assert "log" in places_with(name)
    with open_context(shop.homes[0]) as context:
        erase(context, name, [], everywhere=False, apply=True)
    assert places_with("ann.lee") == set()
    shop.sync()
    assert places_with("ann.lee") == set()
    listed = shop.ask(allowances.list_allowances, "", 100).allowances
    assert [allowance.value for allowance in listed] == ["bob"]
    assert shop.spend_all("bob") == 3 + 2 - 2


@everywhere
def test_a_call_with_room_takes_one_round_trip_though_its_terms_are_new(shop, monkeypatch):
    shop.set("own-limit", limit_usd="9")
    shop.set("anchored", limit_usd="9", anchor="2030-06-05")
    shop.top_up("first", 7, user="with-credit")
    kind, trips = type(shop.callers[0].enforcer._counter_sync.counters), []
    hold = kind.hold
    monkeypatch.setattr(kind, "hold", lambda *arguments: trips.append(1) or hold(*arguments))
    for user in "own-limit", "anchored", "with-credit":
        trips.clear()
        for _ in range(4):
            shop.spend(1, user)
            shop.sync()
        assert len(trips) == 4
        assert shop.spend_all(user) == 9 - 4


@everywhere
def test_the_first_allowances_are_those_of_the_whole_list(shop):
    dice, calls = random.Random(3), []
    with open_admin(shop.homes[0]) as context:
        for number in range(90):
            user = f"u/{number}"
            terms = {
                "limit_usd": str(dice.randrange(1, 50)),
                "anchor": f"2030-01-{number % 20 + 10}",
            }
            own = {name: value for name, value in terms.items() if dice.random() < 0.5}
            allowances.put_allowance(context, "plan", user, own)
            if dice.random() < 0.3:
                allowances.put_credit(context, "plan", user, "first", {"amount_usd": "20"})
            for _ in range(dice.randrange(4)):
                start = record(shop.clock.ms - dice.randrange(35) * DAY_MS, user=user)
                calls.append(ended(start, dice.randrange(DOLLAR)))
    store_calls(shop.homes[0], *calls)
    shop.set("rejected", limit_usd="0")
    assert shop.call("rejected") == 402
    shop.sync()
    with open_context(shop.homes[0]) as context:
        (whole,) = list_budgets(context).budgets
        assert whole.allowances[0].value == "rejected"
        for first in 1, 3, 10:
            (short,) = list_budgets(context, first=first).budgets
            assert short.allowances == whole.allowances[:first]
            assert short.allowance_count == len(whole.allowances)
        scope = BudgetScope(context.settings.budgets[0], context.settings.zone)
        assert fullest_status(context.store, scope, shop.clock.ms, {}, 3).left_out > 10
        (use,) = budget_uses(context.store, context.settings, shop.clock.ms)
    assert use.used_usd == whole.allowances[1].used_usd


def crowd(shop, users):
    """User number n has spent n cents of $2, with the key `even` or `odd`."""
    now = shop.clock.ms
    starts = (record(now, user=f"u{n}", key=("even", "odd")[n % 2]) for n in range(1, users + 1))
    store_calls(shop.homes[0], *(ended(s, n * DOLLAR // 100) for n, s in enumerate(starts, 1)))


@everywhere
@pytest.mark.parametrize("few", [0, 500], ids=["ranked", "looked up"])
def test_a_keys_status_has_the_fullest_allowance_that_it_used_in_that_ones_period(
    shop, monkeypatch, few
):
    monkeypatch.setattr(ranking, "_FEW", few)
    crowd(shop, 121)
    # Her period began on 5 January, after the key's only call for her. Bo's began on 20 December.
    for user, anchor, spent in ("ann", "2030-12-05", 190), ("bo", "2030-12-20", 150):
        shop.set(user, anchor=anchor)
        earlier = ended(record(ms("2030-12-28"), user=user, key="even"), 0)
        later = ended(record(ms("2031-01-08"), user=user, key="odd"), spent * DOLLAR // 100)
        store_calls(shop.homes[0], earlier, later)

    def used(name, **tags):
        key = VirtualKey(name=name, hash="", created_ms=0, tags=tags)
        with open_context(shop.homes[0]) as context:
            uses = budget_uses(context.store, context.settings, shop.clock.ms, key)
        return [use.used_usd for use in uses]

    assert used("odd") == [Decimal("1.9")]
    assert used("even") == [Decimal("1.5")]
    assert used("even", user="ann") == [Decimal("1.9")]
    assert used("unused") == []
    assert used("unused", user="new") == [0]


@everywhere
def test_every_allowance_from_a_share_on_is_kept(shop):
    crowd(shop, 250)
    shop.set("blocked", limit_usd="0")
    shop.top_up("first", 5, user="u250")
    with open_context(shop.homes[0]) as context:
        scope, now = BudgetScope(context.settings.budgets[0], context.settings.zone), shop.clock.ms
        status = fullest_status(context.store, scope, now, {}, 1, from_share=0.8)
        whole = budget_status(context.store, scope, now, {})
    assert {each.value for each in status.allowances} == {
        "blocked",
        *(f"u{number}" for number in range(160, 251)),
    }
    assert status.allowances[:90] == whole.allowances[:90]
    assert status.left_out == 159


def test_customers_with_credit_are_paged_in_order_when_one_name_begins_another(shop):
    users = ["a", "a b", "a-b", "a-b-c", "a.b", "a0", "ab", "b", "b-a", "b-b", "c-a"]
    with open_admin(shop.homes[0]) as context:
        for user in (*users, "c"):
            for credit in "first", "second":
                allowances.put_credit(context, "plan", user, credit, {"amount_usd": "1"})
        for credit in "first", "second":
            allowances.delete_credit(context, "plan", "c", credit)
        for size in range(1, len(users) + 2):
            for start, after in enumerate(["", *users]):
                page = allowances.list_allowances(context, "plan", after, size).allowances
                assert [each.value for each in page] == users[start : start + size]
