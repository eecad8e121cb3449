import random
from itertools import permutations

import msgspec
import pytest
from msgspec.structs import replace

from tests.support.records import NOON, finished, random_records, started, unchanged
from tokenbook.model.call import Call
from tokenbook.model.figures import build_row
from tokenbook.model.matching import group_by_call
from tokenbook.model.merge import latest_per_request, merge, without_ended_starts


def rows(*records, price=unchanged):
    return sorted((row.call for row in merge(records, price)), key=lambda call: call.id)


def test_a_result_replaces_its_start():
    assert rows(finished("a"), started("a")) == [finished("a")]


def test_one_response_is_one_row_with_the_creators_time_and_tags():
    created = finished("a", "r", usage_status="pending", feature="create", input_tokens=None)
    polled = finished("b", "r", time_ms=NOON - 5, creates=False, feature="poll")
    (row,) = rows(polled, created)
    assert (row.id, row.time_ms, row.feature) == ("a", NOON, "create")
    assert (row.usage_status, row.input_tokens) == ("final", 100)


def test_figures_from_a_later_day_are_priced_at_the_creating_requests_time():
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


def test_requests_that_were_seen_leaving_are_rows_whatever_comes_back():
    assert len(rows(finished("a", "r", 100), finished("b", "r", 200), finished("c", "r", 100))) == 3


def test_empty_ids_providers_and_accounts_keep_rows_apart():
    assert len(rows(finished("a"), finished("b"))) == 2
    assert len(rows(finished("a", "r"), finished("b", "r", provider="gemini"))) == 2
    assert len(rows(finished("a", "r"), finished("b", "r", account="other"))) == 2


def test_a_record_with_no_account_joins_the_one_response_that_it_matches():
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
    rng = random.Random(5)
    for _ in range(200):
        records = random_records(rng, 8)
        shuffled = rng.sample(records * 2, len(records) * 2)
        assert rows(*shuffled) == rows(*records)


def second_hand(call_id, tokens, **fields):
    logged = {"retold": True, "source": "import", "account": None, "time_ms": NOON - 9}
    return finished(call_id, "r", tokens, **logged | fields)


def on_subscription(record):
    return replace(record, billing="subscription", cost_nanos=0, list_nanos=record.input_tokens)


def by_billing(call):
    """Price at one nano-dollar a token, as `finished` does."""
    billed = replace(call, cost_nanos=call.input_tokens, list_nanos=None)
    return on_subscription(call) if call.billing == "subscription" else billed


@pytest.mark.parametrize(
    ("status", "seen", "logged", "expected"),
    [
        ("final", 100, 900, ("final", 100, False)),
        ("partial", 100, 900, ("final", 900, True)),
        pytest.param(
            "partial", 100, 100, ("partial", 100, False), id="a-copy-of-the-same-interrupted-stream"
        ),
        ("partial", 100, 1, ("partial", 100, False)),
        ("missing", None, 900, ("final", 900, True)),
    ],
)
def test_a_second_hand_record_joins_the_observed_response(status, seen, logged, expected):
    live = finished("a", "r", seen, usage_status=status, account="one", feature="live", status=200)
    (row,) = rows(on_subscription(second_hand("b", logged, feature="log")), live, price=by_billing)
    assert (row.usage_status, row.input_tokens, row.retold) == expected
    assert (row.id, row.account, row.feature, row.status) == ("a", "one", "live", 200)
    assert (row.billing, row.cost_nanos) == ("billed", expected[1])


def test_the_largest_second_hand_record_wins():
    (row,) = rows(second_hand("a", 5), second_hand("b", 70), second_hand("c", 6, account="other"))
    assert row.input_tokens == 70


def test_a_second_hand_record_adds_no_row_when_an_id_has_two_responses():
    seen = finished("a", "r", 100), finished("b", "r", 200)
    assert rows(*seen, second_hand("c", 200), second_hand("d", 300)) == list(seen)


def test_what_was_once_billed_stays_billed_in_any_order_and_batches():
    rng = random.Random(8)
    for _ in range(300):
        logged = [
            second_hand(rng.choice("ab"), tokens, revision=tokens, recorded_ms=NOON + number)
            for number, tokens in enumerate(rng.choices([5, 6, 7], k=4))
        ]
        records = [on_subscription(r) if rng.random() < 0.8 else r for r in logged]
        kept = []
        for record in rng.sample(records * 2, 8):
            (row,) = merge([*kept, record], by_billing)
            kept = row.records or [row.call]
        largest = max(record.input_tokens for record in records)
        is_billed = any(record.billing == "billed" for record in records)
        for call in (row.call, *rows(*records, price=by_billing)):
            worth = (largest, None) if is_billed else (0, largest)
            assert (call.cost_nanos, call.list_nanos) == worth


def test_a_logs_proof_and_then_the_latest_answer_decide_the_billing_in_any_order():
    rng = random.Random(9)
    for _ in range(300):
        answers = rng.choices(["billed", "subscription"], k=4)
        proven = rng.choice([0, 1, 2, None, None])
        records = [
            second_hand(rng.choice("ab"), tokens, revision=tokens, recorded_ms=NOON + number)
            for number, tokens in enumerate(rng.choices([5, 6, 7], k=4))
        ]
        records = [
            by_billing(
                replace(r, billing=answers[n], billing_changes=n, billing_proven=n == proven)
            )
            for n, r in enumerate(records)
        ]
        kept = []
        for record in rng.sample(records * 2, 8):
            (row,) = merge([*kept, record], by_billing)
            kept = row.records or [row.call]
        expected = answers[-1 if proven is None else proven]
        assert [call.billing for call in (row.call, *rows(*records, price=by_billing))] == [
            expected
        ] * 2


def test_records_with_a_guessed_provider_join_the_response_observed_at_another():
    response_id = "chatcmpl-" + "a" * 29
    seen = finished("a", response_id, 10, provider="azure", usage_status="partial")
    bare = finished("b", response_id, source="import", endpoint="", account=None)
    span = finished("c", response_id, 900, retold=True, endpoint="")

    def price(call):
        return replace(call, cost_nanos={"azure": 110, "openai": 100}[call.provider])

    for order in permutations([seen, bare, span]):
        kept = []
        for record in order:
            merged = merge([*kept, record], price)
            kept = [each for row in merged for each in row.records or [row.call]]
        (row,) = merged
        assert (row.call.provider, row.call.input_tokens, row.call.cost_nanos) == (
            "azure",
            100,
            110,
        )


def test_a_short_id_joins_nothing_at_another_host():
    assert len(rows(finished("a", "r", provider="groq"), second_hand("b", 100))) == 2


def reported(number, tokens=100, **fields):
    return finished(f"reported-{number}", "r", tokens, client_reported=True, **fields)


def test_a_span_that_lacks_the_cached_tokens_does_not_outrank_the_programs_own_report():
    tracked = reported(1, source="track", cache_read_tokens=90, cost_nanos=19, key="service")
    span = reported(2, retold=True, key="collector")
    for copy in (span, replace(span, client_reported=False)):
        (row,) = rows(tracked, copy)
        assert (row.cost_nanos, row.cache_read_tokens) == (19, 90)


@pytest.mark.parametrize("less", [{"tokens": 1}, {"model": "cheap", "cost_nanos": 1}])
def test_a_report_of_other_counts_or_another_model_does_not_lower_a_spans_row(less):
    def price(call):
        return replace(call, cost_nanos=1 if call.model == "cheap" else call.input_tokens)

    (row,) = rows(reported(1, **less), reported(2, retold=True, key="collector"), price=price)
    assert (row.model, row.cost_nanos) == ("m", 100)


def test_a_batch_is_settled_by_results_that_other_code_on_another_route_reads():
    started_by, read_by = ({"code": name, "route": f"/{name}"} for name in ("start", "read"))
    job = finished("a", "r", usage_status="pending", held_nanos=500, tags=started_by)
    results = finished("b", "r", usage_status="settled", creates=False, tags=read_by)
    assert [row.usage_status for row in rows(job, results)] == ["settled"]


@pytest.mark.parametrize("seed", range(40))
def test_the_shortcuts_give_the_rows_of_the_full_matching(seed):
    dice = random.Random(seed)
    everything = random_records(dice, 8)
    for size in (1, 2, 3, len(everything)):
        records = dice.sample(everything, min(size, len(everything)))
        calls = group_by_call(latest_per_request(records, unchanged), ())
        expected = {row.call.id: row for row in (build_row(call, unchanged) for call in calls)}
        merged = merge(without_ended_starts(records), unchanged)
        assert {row.call.id: row for row in merged} == expected


@pytest.mark.parametrize("field", ["api", "endpoint", "provider"])
def test_a_record_without_a_required_field_is_rejected(field):
    fields = msgspec.to_builtins(finished("a", endpoint=""))
    del fields[field]
    with pytest.raises(msgspec.ValidationError, match=f"missing required field `{field}`"):
        msgspec.json.decode(msgspec.json.encode(fields), type=Call)


def test_an_import_that_was_not_timed_keeps_the_latency_of_a_span():
    exchange = finished("a", "r", source="import", latency_ms=None)
    span = finished("b", "r", source="otel", retold=True, span_id="s", latency_ms=1234)
    assert [row.latency_ms for row in rows(exchange, span)] == [1234]
    assert [row.latency_ms for row in rows(replace(exchange, latency_ms=9), span)] == [9]
