"""Rules that hold for every format spec and every profile."""

from collections import Counter

import pytest

from tokenbook.keys.resource_refs import references_in_json
from tokenbook.providers.registry import PROVIDERS
from tokenbook.wire.formats.registry import error_body
from tokenbook.wire.routes import APIS, api_named

LOOKED_UP_BY_NAME = (
    "bounds", "prompt", "read_details", "model_is_in_url", "generates_text", "runs_any_model",
    "can_be_deferred", "is_separate_work", "is_cache_storage",
)  # fmt: skip
each_spec = pytest.mark.parametrize("spec", APIS, ids=lambda spec: spec.name)


@each_spec
def test_specs_with_one_name_agree(spec):
    first = api_named(spec.name)
    assert [name for name in LOOKED_UP_BY_NAME if getattr(spec, name) != getattr(first, name)] == []


@each_spec
def test_a_spec_names_only_registered_providers(spec):
    assert {spec.maker, *spec.hosts, *(spec.socket.only_at if spec.socket else ())} <= set(
        PROVIDERS
    )


def test_savings_looks_at_the_apis_that_generate_text_and_not_at_others():
    names = {spec.name for spec in APIS if spec.generates_text}
    assert names.isdisjoint({"embeddings", "images", "speech", "batch", "unknown"})
    assert names >= {
        "chat", "completions", "responses", "messages", "generate_content", "interactions",
        "converse", "invoke_model", "ollama",
    }  # fmt: skip


@pytest.mark.parametrize("field", ["choose_provider", "build_error"])
def test_the_specs_of_one_maker_do_not_compete(field):
    chosen = {(spec.maker, getattr(spec, field)) for spec in APIS if getattr(spec, field)}
    assert len({maker for maker, _ in chosen}) == len(chosen)


@each_spec
def test_a_stored_prompt_needs_a_grant(spec):
    for field in spec.prompt.stored if spec.prompt else ():
        assert references_in_json(b'{"%b":"earlier"}' % field.encode()).grants == {"stored": field}


def test_each_reference_has_one_rule_and_a_name_that_can_match():
    names = Counter((name, rule) for spec in APIS for name, rule in spec.references.items())
    assert len({name for name, _ in names}) == len(names)
    assert [name for name, _ in names if name != name.lower().replace("_", "")] == []


@pytest.mark.parametrize("provider", PROVIDERS.values(), ids=PROVIDERS)
def test_a_profile_names_an_error_shape_that_exists(provider):
    assert b"tokenbook: no." in error_body(provider.error_shape, 418, "code", "no.")
