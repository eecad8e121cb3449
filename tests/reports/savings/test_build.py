"""Saving rules in combination, scaling to a month, filters, and the cache file."""

import random
import shutil

import pytest

from tests.support.planted import MINUTE, amounts, call, combined, let_wait, mark, plant, savings_of
from tests.support.records import NOON
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.sqlite import reader
from tokenbook.model.errors import InputError
from tokenbook.model.money import to_nanos
from tokenbook.model.prefixes import PREFIX_LENGTHS
from tokenbook.reports.queries import parse_query
from tokenbook.reports.savings import cache
from tokenbook.reports.savings.build import build_savings
from tokenbook.services.context import open_context

DAY = 24 * 60
PROMPT = mark(b"p" * PREFIX_LENGTHS[10])
LONG = 1000 * 10_000  # What a 3,000-token answer saves.


def test_each_saving_is_priced_alone_and_the_total_counts_nothing_twice(home):
    """Two calls to gpt-5.4: input 2,500, cached 250, output 15,000. Mini is 0.3 of that."""
    let_wait(home)
    same = {"provider": "openai", "api": "chat", "model": "gpt-5.4", "first_token_ms": None}
    same |= {"input": 8000, "output": 6000, "reasoning": 4000, "prefixes": PROMPT}
    found = savings_of(home, call(0, **same), call(1, **same))
    cost = 2 * (8000 * 2500 + 6000 * 15_000)
    assert amounts(found) == {
        "prefixes": 8000 * (2500 - 250),
        "batch_or_flex": cost // 2,
        "reasoning": 2 * 2000 * 15_000,
        "long_outputs": 2 * 500 * 15_000,
        "cheaper_model": cost * 7 // 10,
    }
    # On flex the list has input 1,250, cached 130 and output 7,500; for mini 375, 37.5 and 2,250.
    left = {
        None: 8000 * 375 + 300_000 + 2 * 3500 * 2250,
        "guess": 8000 * (1250 + 130) + 2 * 6000 * 7500,
        "changes_answers": 2 * (8000 * 750 + 3500 * 4500),
        "sure": cost,
    }
    together = {None: found.combined, **found.by_certainty}
    assert {
        name: cost - to_nanos(each.monthly_usd) // 30 for name, each in together.items()
    } == left
    assert [to_nanos(f.saved_usd) for f in found.findings] == sorted(
        amounts(found).values(), reverse=True
    )


def test_a_lost_call_is_saved_only_once(home):
    lost = call(cache_write=8000, output=3000, finish_reason="max_tokens", first_token_ms=None)
    found, cost = savings_of(home, lost), 1000 * 2000 + 8000 * 2500 + 3000 * 10_000
    assert amounts(found) == {"unread_writes": 8000 * 500, "truncated": cost, "long_outputs": LONG}
    assert combined(found) == cost


def test_trimmed_history_can_be_what_takes_a_prompt_under_the_threshold(home):
    sizes = [100_000, 150_000, 160_000, 170_000, 180_000, 190_000, 205_000]
    found = savings_of(home, *(call(n, input=size, session="s") for n, size in enumerate(sizes)))
    trimmed, capped = (205_000 * 4000 - size * 2000 + 100 * 5000 for size in (155_000, 200_000))
    assert amounts(found) == {"history": trimmed, "long_context": capped}
    assert combined(found) == trimmed


def test_what_is_not_advised_takes_nothing_from_the_total(home):
    """Caching would not pay, and nothing shows that the calls can wait."""
    fields = {"input": 8000, "output": 3000, "prefixes": PROMPT, "first_token_ms": None}
    found = savings_of(home, *(call(minute, **fields) for minute in (0, 10, 20)))
    assert (amounts(found), combined(found)) == ({"long_outputs": 3 * LONG}, 3 * LONG)


def test_a_feature_is_not_told_both_to_cache_and_to_stop_caching(home):
    repeated = [call(minute, input=8000, prefixes=PROMPT) for minute in range(4)]
    unread = call(100, model="claude-haiku-4-5", cache_write=8000)
    found = savings_of(home, *repeated, unread)
    assert amounts(found).keys() == {"prefixes", "some_unread_writes"}


def test_the_first_thing_to_try_is_the_largest_single_step(home):
    spread = [call(output=0, feature=name) for name in "abc"]
    found = savings_of(home, *spread, call(finish_reason="max_tokens"))
    assert amounts(found) == {"empty": 3 * 2_000_000, "truncated": 3_000_000}
    assert found.first == "truncated"


def test_a_saving_that_needs_foresight_is_not_put_before_a_larger_one(home):
    writes = call(0, cache_write=5000), call(1, cache_read=5000), call(2, cache_write=6000)
    found = savings_of(home, *writes, call(output=3000))
    assert amounts(found) == {"long_outputs": LONG, "some_unread_writes": 6000 * 500}
    assert found.first == "long_outputs"


def random_calls(dice, number, minutes):
    for n in range(number):
        output = dice.choice([0, 100, 3000])
        yield call(
            dice.uniform(*minutes),
            user=f"user-{n % 25}",
            feature=dice.choice(["a", "b", None]),
            session=dice.choice([None, "s"]),
            attempt=dice.choice([1, 1, 1, 2]),
            model=dice.choice(["case-model", "claude-opus-4-6", "claude-haiku-5-5"]),
            input=dice.choice([500, 8000, 105_000, 205_000]),
            cache_read=dice.choice([0, 0, 0, 5000]),
            cache_write=dice.choice([0, 0, 5000, 7000]),
            output=output,
            reasoning=dice.choice([None, output * 2 // 3]),
            prefixes=dice.choice([None, PROMPT]),
            first_token_ms=dice.choice([None, 300]),
            finish_reason=dice.choice(["end_turn"] * 5 + ["max_tokens"]),
        )


def test_no_calls_save_more_than_they_cost(home):
    plant(home, *random_calls(random.Random(1), 150, (0, 30)))
    assert len(savings_of(home).findings) >= 8
    for user in range(25):
        found = savings_of(home, where=[f"user=user-{user}"])
        assert 0 < max(amounts(found).values()) <= combined(found) <= to_nanos(found.total.cost_usd)
        assert combined(found) <= sum(amounts(found).values())
        assert all(to_nanos(source.saved_usd) > 0 for f in found.findings for source in f.sources)


def test_cached_days_give_the_same_result_as_one_pass(home):
    dice = random.Random(2)
    for start in range(600, 900, 30):  # Across midnight, which is at 720.
        now = {"now_ms": NOON + (start + 30) * MINUTE, "until": "2026-12-21"}
        kept = savings_of(home, *random_calls(dice, 20, (start, start + 30)), **now)
    shutil.rmtree(home / "kept")
    assert kept.findings == savings_of(home, **now).findings != ()


def test_a_server_prices_a_recent_call_again_once_a_later_one_changes_it(home):
    plant(home, call(0, cache_write=8000), call(1, output=3000))
    with open_context(home) as context:
        query = parse_query(context.settings.zone, (), (), None, None)

        def saved():
            now_ms = NOON + 30 * MINUTE
            return amounts(
                build_savings(context.store, context.prices, query, home / "kept", now_ms)
            )

        assert saved() == {"unread_writes": 8000 * 500, "long_outputs": LONG}
        plant(home, call(2, cache_read=8000))
        assert saved() == {"long_outputs": LONG}


@pytest.mark.parametrize("few_calls", [-1, 10**6], ids=["by-columns", "by-scan"])
def test_a_new_filter_is_summed_from_each_calls_kept_savings(home, monkeypatch, few_calls):
    monkeypatch.setattr(reader, "FEW_CALLS", few_calls)
    dice = random.Random(3)
    calls = [*random_calls(dice, 300, (600, 840)), *random_calls(dice, 30, (700, 700))]
    filters = ["user=user-3"], ["session=s", "user!=user-4"], ["finish_reason=max_tokens"]
    for planted in calls, [call(701, user="user-3", output=3000)]:
        plant(home, *planted)
        analysed = [savings_of(home, where=each, until="2026-12-21") for each in filters]
        assert all(each.findings for each in analysed)
        for file in (home / "kept").glob("*.json"):
            file.unlink()
        savings_of(home, until="2026-12-21")
        with monkeypatch.context() as patch:
            patch.setattr(cache, "read_calls", None)
            assert [
                savings_of(home, where=each, until="2026-12-21") for each in filters
            ] == analysed


def test_the_top_models_and_the_first_thing_to_try(home):
    dear = call(model="case-dear", output=3000)
    found = savings_of(home, dear, call(input=50_000), call(output=0))
    assert (found.most_cost.model, to_nanos(found.most_cost.cost_usd)) == ("case-dear", 160_000_000)
    assert (found.most_tokens.model, found.most_tokens.tokens) == ("case-model", 51_100)
    assert (found.findings[0].lever, found.first) == ("long_outputs", "empty")


def test_what_caching_has_saved_is_net_of_its_fees(home):
    reads = [call(n, cache_read=8000) for n in (1, 2)]
    cache = savings_of(home, call(cache_write_1h=8000), *reads).cache
    assert (to_nanos(cache.read_saved_usd), to_nanos(cache.net_usd)) == (
        2 * 8000 * 1800,
        8000 * (3600 - 2000),
    )


@pytest.mark.parametrize(
    ("first_day", "since", "days", "calls"),
    [(-2, None, 3, 2), (-2, "2026-01-01", 3, 2), (-45, None, 30, 1), (-59, "2026-10", 60, 2)],
)
def test_a_month_is_scaled_from_the_days_that_the_ledger_has_seen(
    home, first_day, since, days, calls
):
    found = savings_of(home, call(first_day * DAY, output=3000), call(output=3000), since=since)
    assert to_nanos(found.findings[0].monthly_usd) == calls * LONG * 30 // days
    assert f"the {days} days" in found.notes[0]


def test_use_that_is_not_spend_does_not_lengthen_the_history(home):
    found = savings_of(home, call(-45 * DAY, billing="subscription"), call(output=3000))
    assert (found.scaled_from.days, to_nanos(found.findings[0].monthly_usd)) == (1, LONG * 30)


def test_one_day_is_not_passed_off_as_a_month(home):
    with pytest.raises(InputError, match="--since and --until"):
        savings_of(home, call(-45 * DAY), call(output=3000), where=["day=2026-12-20"])


def test_a_period_that_begins_after_today_is_rejected(home):
    with pytest.raises(InputError, match="before it begins"):
        savings_of(home, since="2030-01-01", until=None)


def test_calls_that_are_left_out_are_counted(home):
    found = savings_of(home, call(), call(model="unheard-of"), call(stated_nanos=5, output=3000))
    assert (found.not_priced_calls, found.not_repriced_calls, found.findings) == (1, 1, [])
    assert "Not priced: 1 of 3" in found.notes[1]
    assert "Not repriced: 1 of 3" in found.notes[2]


@pytest.mark.parametrize("field", ["feature", "user"])
def test_a_filter_does_not_hide_the_reader_of_a_write(home, field):
    writer = call(0, cache_write=8000, output=3000, **{field: "writer"})
    reader = call(1, cache_read=8000, output=5000, **{field: "reader"})
    assert amounts(savings_of(home, writer, reader, where=[f"{field}=writer"])) == {
        "long_outputs": LONG
    }
    assert amounts(savings_of(home, where=[f"{field}!=writer"])) == {"long_outputs": 2 * LONG}


def test_a_findings_filter_lists_its_calls(home):
    lost = {"finish_reason": "length", "feature": None, "user": "u"}
    others = [call(**lost | {name: "other"}) for name in lost]
    asked = ["user=u", "feature=", "feature=none-has-this"]
    (finding,) = savings_of(home, call(1, **lost), call(2, **lost), *others, where=asked).findings
    with open_context(home) as context:
        listed = context.store.calls(parse_query(context.prices.settings.zone, (), finding.where))
        assert [each.time_ms for each in listed] == [NOON + MINUTE, NOON + 2 * MINUTE]


def test_a_write_is_unread_only_once_it_has_expired(home):
    assert not savings_of(home, call(cache_write=8000), now_ms=NOON + 4 * MINUTE).findings
    assert amounts(savings_of(home, now_ms=NOON + 7 * MINUTE)) == {"unread_writes": 8000 * 500}


def test_only_the_days_that_changed_are_read_again(home, monkeypatch):
    savings_of(home, *(call(-n * DAY, output=3000) for n in range(5)))
    read, stream = [], CallReader.stream

    def counted(*arguments):
        rows = list(stream(*arguments))
        read.extend(rows)
        return iter(rows)

    monkeypatch.setattr(CallReader, "stream", counted)
    assert (amounts(savings_of(home)), len(read)) == ({"long_outputs": 5 * LONG}, 0)
    late = call(-2 * DAY, output=3000)
    assert (amounts(savings_of(home, late)), len(read)) == ({"long_outputs": 6 * LONG}, 2)


def test_a_late_call_on_the_next_day_changes_a_cached_day(home):
    assert amounts(savings_of(home, call(719, cache_write=8000))) == {"unread_writes": 8000 * 500}
    assert amounts(savings_of(home, call(721, cache_read=8000))) == {}


def test_new_settings_are_never_answered_from_the_old(home):
    assert not savings_of(home, call(user="ann")).findings
    let_wait(home)
    assert to_nanos(savings_of(home).findings[0].saved_usd) == 1_500_000
    settings = home / "tokenbook.toml"
    settings.write_text(settings.read_text().replace("batch = 0.5", "batch = 0.25"))
    assert to_nanos(savings_of(home).findings[0].saved_usd) == 2_250_000


def test_a_damaged_or_unwritable_cache_changes_no_answer(home):
    savings_of(home, call(output=3000))
    (file,) = (home / "kept").iterdir()
    file.write_bytes(file.read_bytes()[:20])
    assert amounts(savings_of(home)) == {"long_outputs": LONG}
    shutil.rmtree(home / "kept")
    (home / "kept").touch()
    assert amounts(savings_of(home)) == {"long_outputs": LONG}
