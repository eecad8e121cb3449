import pytest

from tokenbook.model.periods import now_ms


def budget(limit=10, period="day", more="", name="team"):
    return f'[[budgets]]\nname = "{name}"\nlimit_usd = {limit}\nperiod = "{period}"\n{more}\n'


def test_each_threshold_is_told_once_in_a_period(book):
    book.configure(budget())
    book.spend("2026-12-14T09:00", "4.999999999")
    assert book.titles("2026-12-14T09:01") == []
    book.spend("2026-12-14T09:02", "0.000000001")
    assert book.titles("2026-12-14T09:03") == ["Budget 'team' reached 50%"]
    assert book.titles("2026-12-14T09:04") == []
    book.spend("2026-12-14T09:05", "6")
    (alert,) = book.check("2026-12-14T09:06")
    assert (alert.title, alert.level) == ("Budget 'team' reached 100%", "critical")
    assert "$11.00 of $10.00" in alert.body
    assert book.titles("2026-12-15T00:01") == []
    book.spend("2026-12-15T09:00", "8")
    assert book.titles("2026-12-15T09:01") == ["Budget 'team' reached 80%"]


def test_a_raised_limit_arms_the_thresholds_again(book):
    book.configure(budget(more="thresholds = [100]"))
    book.spend("2026-12-14T09:00", "10")
    assert len(book.check("2026-12-14T09:01")) == 1
    book.configure(budget(20, more="thresholds = [100]"))
    assert book.titles("2026-12-14T09:02") == []
    book.spend("2026-12-14T09:03", "10")
    assert book.titles("2026-12-14T09:04") == ["Budget 'team' reached 100%"]


def test_a_budget_for_all_time_is_told_once_for_good(book):
    book.configure(budget(period="total"))
    book.spend("2026-01-14T09:00", "5")
    assert (len(book.check("2026-01-14T09:01")), book.titles("2026-12-14T09:01")) == (1, [])


@pytest.mark.parametrize("period", ["day", "month"])
@pytest.mark.parametrize("checked", ["2026-12-31T15:00:05", "2027-01-03T09:00"])
def test_a_crossing_just_before_local_midnight_is_still_told(book, period, checked):
    book.configure(budget(period=period), zone="Asia/Seoul")
    book.check("2026-12-31T14:59:50")
    book.spend("2026-12-31T14:59:59", "10")
    (alert,) = book.check(checked)
    assert "ended at 2027-01-01 00:00 KST" in alert.body


def test_old_calls_raise_nothing_when_they_are_imported(book):
    book.configure(budget())
    book.check("2026-12-14T08:59")
    book.spend("2026-12-13T12:00", "50", source="import")
    assert book.titles("2026-12-14T09:00") == []


def test_ten_thousand_users_make_one_message(book):
    book.configure(budget(1, more='per = "user"'))
    book.add(book.call("2026-12-14T09:00", "0.5", user=f"user-{n:04}") for n in range(10_000))
    book.spend("2026-12-14T09:00", "1", user="user-0412")
    (alert,) = book.check("2026-12-14T09:01")
    assert alert.title == "Budget 'team': 10,000 users reached 50% or more"
    assert alert.body.startswith("1 at 100%, 9,999 at 50%.\n'user-0412': $1.50 of $1.00 used.")
    assert "And 9,995 more." in alert.body
    assert book.titles("2026-12-14T09:02") == []


def test_a_trickle_of_users_is_gathered_and_none_is_lost(book):
    book.configure(budget(1, more='per = "tag:team"\n[alerts]\nburst = 2'))
    told = []
    for minute in range(5):
        book.spend(f"2026-12-14T23:5{minute}", "1", tags={"team": f"t{minute}"})
        told += book.titles(f"2026-12-14T23:5{minute}:30")
    assert told == [f"Budget 'team': 'team' tag 't{n}' reached 100%" for n in (0, 1)]
    assert book.titles("2026-12-15T00:51") == []
    assert book.titles("2026-12-15T00:52") == ["Budget 'team': 3 'team' tags reached 100%"]


def test_only_the_budget_that_refused_is_named_and_not_once_it_is_raised(book, product, provider):
    def budgets(limit):
        blocks = 'action = "block"\nthresholds = []\nper = "user"'
        price = '[[prices]]\nprovider = "openai"\nmodel = "dear"\ninput = 1\noutput = 1000\n'
        return price + budget(limit, "total", blocks) + budget(50, "total", blocks, "roomy")

    book.spend(now_ms(), "0.97", user="user-0412")
    request = {"model": "dear", "messages": [], "max_completion_tokens": 100}  # Ten cents.
    quiet = '[alerts]\noff = ["refusal", "unpriced"]'
    with product.serving(provider.url, settings=budgets(1) + quiet) as server:
        for body in (request, request | {"model": "unheard-of"}):
            user = {"x-tokenbook-user": "user-0412"}
            assert server.request("/openai/v1/chat/completions", body, user).status == 402
    product.point_at(provider.url, budgets(2))
    assert book.titles(now_ms()) == ["No price for model 'unheard-of'"]
    product.point_at(provider.url, budgets(1))
    (alert,) = book.check(now_ms())
    assert book.titles(now_ms()) == []
    assert alert.title == "Budget 'team' is rejecting calls for user 'user-0412'"
    assert "$0.97 of $1.00" in alert.body


@pytest.mark.parametrize(
    ("days", "limit", "titles"),
    [
        pytest.param(9, 300, ["Budget 'team' on course for $310.00 of $300.00"], id="over"),
        pytest.param(9, 310, [], id="just-within"),
        pytest.param(3, 100, [], id="too-few-days-to-know"),
    ],
)
def test_forecast(book, days, limit, titles):
    book.configure(budget(limit, "month"))
    book.add(book.call(f"2026-12-{day:02}T12:00", "10") for day in range(1, days + 1))
    assert book.titles(f"2026-12-{days + 1:02}T00:00") == titles
    assert book.titles(f"2026-12-{days + 1:02}T00:00") == []
