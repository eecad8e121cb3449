import random

import pytest
from xxhash import xxh3_64_digest

from tokenbook.model.prefixes import PrefixHasher, prefix_hashes, prompt_size, shared_tokens

hash_prompt = PrefixHasher(b"one secret").hash_prompt
TEXT = random.Random(1).randbytes(400_000)


def test_a_prompt_too_short_to_be_cached_has_no_field():
    assert hash_prompt(TEXT[:3000]) is None


@pytest.mark.parametrize(("size", "most_bytes"), [(4000, 8), (8192, 20), (200_000, 76)])
def test_the_field_is_small_and_holds_the_prompts_size(size, most_bytes):
    field = hash_prompt(TEXT[:size])
    assert prompt_size(field) == size
    assert len(field) <= most_bytes


def test_a_shared_prefix_is_measured_to_within_twelve_percent():
    chance = random.Random(2)
    for _ in range(400):
        shared = round(4000 * 90 ** chance.random())
        tails = (chance.randbytes(chance.choice([40, 2000, 50_000])) for _ in range(2))
        ours, theirs = (hash_prompt(TEXT[:shared] + tail) for tail in tails)
        equal = sum(
            a == b for a, b in zip(prefix_hashes(ours), prefix_hashes(theirs), strict=False)
        )
        found = shared_tokens(ours, equal, prompt_size(ours) // 4)
        assert found == pytest.approx(shared / 4, rel=0.12)


def test_an_early_change_alters_every_later_hash():
    changed = TEXT[:3500] + b"!" + TEXT[3501:]
    ours, theirs = prefix_hashes(hash_prompt(TEXT)), prefix_hashes(hash_prompt(changed))
    assert [a == b for a, b in zip(ours, theirs, strict=True)] == [True] + [False] * (len(ours) - 1)


def test_no_hash_can_be_made_without_the_secret():
    ours = prefix_hashes(hash_prompt(TEXT))
    assert not set(ours) & set(prefix_hashes(PrefixHasher(b"another").hash_prompt(TEXT)))
    assert ours[0] not in xxh3_64_digest(TEXT[:3328])


def test_a_prompt_that_is_mostly_media_claims_no_tokens():
    field = hash_prompt(TEXT)
    assert shared_tokens(field, len(prefix_hashes(field)), 1500) == 0


def test_input_that_the_provider_added_is_not_claimed_as_shared():
    field = hash_prompt(TEXT[:8000])
    assert shared_tokens(field, len(prefix_hashes(field)), 50_000) == pytest.approx(2000, rel=0.12)


@pytest.mark.parametrize("cuts", [(0, 1), (3327, 3328), (3328, 3400), (100, 9000), (9999, 10_000)])
def test_a_prompt_in_parts_has_the_same_hashes(cuts):
    text, (first, second) = TEXT[:10_000], cuts
    assert hash_prompt(text[:first], text[first:second], text[second:]) == hash_prompt(text)
