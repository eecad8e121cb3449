"""The shortest prompts that can be cached, as Anthropic's guide to prompt caching lists them."""

import pytest

from tokenbook.reports.savings.scenarios import cache_rule

MINIMUMS = {
    512: "opus-5 opus-5-5 sonnet-5-5 haiku-5-5 fable-5 fable-5-1 mythos-5 mythos-5-1",
    1024: "opus-4-20250514 opus-4-0 opus-4-1-20250805 opus-4-8 sonnet-4@20250514 "
    "sonnet-4-5-20250929 sonnet-4-6 sonnet-5 3-7-sonnet-latest",
    2048: "opus-4-7 mythos-preview 3-5-haiku-20241022 3-haiku-20240307",
    4096: "opus-4-5-20251101 opus-4-6 haiku-4-5 sonnet-9",
}


@pytest.mark.parametrize("minimum", MINIMUMS)
def test_each_claude_model_has_its_minimum_cacheable_length(minimum):
    names = MINIMUMS[minimum].split()
    for provider, form in (("anthropic", "claude-%s"), ("bedrock", "us.anthropic.claude-%s-v1:0")):
        found = {name: cache_rule(provider, form % name).min_tokens for name in names}
        assert found == dict.fromkeys(names, minimum)
