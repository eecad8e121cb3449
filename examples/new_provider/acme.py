"""The profile of Acme, a made-up provider. It would be `src/tokenbook/providers/acme.py`."""

from tokenbook.providers.profile import Auth, CacheRule, Clients, Provider, Quirks, SavingsRules

_CACHE = CacheRule(
    min_tokens=1024,
    lifetime_ms=10 * 60_000,
    has_write_fee=False,
    advice='Set "reuse_briefing": true.',
)

ACME = Provider(
    name="acme",
    # The proxy sends /acme/... here, and a recorded URL with this host is Acme's.
    base_url="https://api.acme.example",
    # Acme's SDK can read only this shape of error, which acme_answers.py defines.
    error_shape="acme",
    # Acme has no endpoint for OpenAI's chat requests.
    chat_path=None,
    models="roadrunner-",
    billing_zone="America/Phoenix",
    auth=Auth(key_header="x-acme-key", key_prefixes=("acme_",)),
    clients=Clients(base_url_variables={"ACME_BASE_URL": ""}, user_agent="acme-python"),
    quirks=Quirks(request_id_header="x-acme-request"),
    savings=SavingsRules(cache_rule=lambda model: _CACHE),
)
