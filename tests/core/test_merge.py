import random

from msgspec.structs import replace

from tests.support.records import NOON, finished, random_records, started, unchanged
from tokenbook.core.merge import merge


def rows(*records, price=unchanged):
    return sorted((row.call for row in merge(records, price)), key=lambda call: call.id)


def test_a_result_replaces_its_start():
    assert rows(finished("a"), started("a")) == [finished("a")]


def test_one_reply_is_one_row_with_the_creators_time_and_tags():
    created = finished("a", "r", usage_status="pending", feature="create", input_tokens=None)
    polled = finished("b", "r", time_ms=NOON - 5, creates=False, feature="poll")
    (row,) = rows(polled, created)
    assert (row.id, row.time_ms, row.feature) == ("a", NOON, "create")
    assert (row.usage_status, row.input_tokens) == ("final", 100)


def test_figures_from_a_later_day_are_priced_for_the_creators():
    created = finished("a", "r", usage_status="pending", completion_window="8h")
    polled = finished("b", "r", time_ms=NOON + 10**9, creates=False)
    asked = []

    def price(call):
        asked.append((call.price_time_ms, call.completion_window))
        return replace(call, cost_nanos=60)

    (row,) = merge([polled, created], price)
    assert (row.call.cost_nanos, asked) == (60, [(NOON, "8h")])
    assert merge([*row.records, polled], price) == [row]
    assert len(asked) == 1


def test_different_final_counts_are_different_replies():
    assert len(rows(finished("a", "r", 100), finished("b", "r", 200), finished("c", "r", 100))) == 2


def test_empty_ids_providers_and_accounts_keep_rows_apart():
    assert len(rows(finished("a"), finished("b"))) == 2
    assert len(rows(finished("a", "r"), finished("b", "r", provider="gemini"))) == 2
    assert len(rows(finished("a", "r"), finished("b", "r", account="other"))) == 2


def test_a_record_with_no_account_joins_the_one_reply_that_it_matches():
    known = finished("a", "r", 100, account="one"), finished("b", "r", 200, account="two")
    imported = finished("c", "r", 200, account=None, source="import")
    assert rows(*known, imported) == list(known)
    assert rows(imported)[0].account == "default"


def test_a_replay_keeps_the_first_cost_and_a_reprice_outranks_both():
    first, replayed = finished("a"), finished("a", cost_nanos=7, recorded_ms=NOON + 1)
    repriced = finished("a", cost_nanos=9, repriced=1)
    assert rows(replayed, first) == [first]
    assert rows(repriced, replayed, first) == [repriced]


def test_order_and_repetition_do_not_matter():
    dice = random.Random(5)
    for _ in range(200):
        records = random_records(dice, 8)
        shuffled = dice.sample(records * 2, len(records) * 2)
        assert rows(*shuffled) == rows(*records)
