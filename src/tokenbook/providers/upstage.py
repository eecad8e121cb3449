"""Upstage's profile. genai-prices does not list Upstage, so its prices are in `upstage.toml`."""

import re
from pathlib import Path

from tokenbook.providers.profile import (
    Auth,
    Clients,
    ModelFamily,
    PriceRules,
    Provider,
    Quirks,
    SavingsRules,
    Signature,
)


def _bundled_name(model: str) -> str:
    """Upstage writes both solar-pro4 and solar-pro-4, and sells its embedding models in pairs."""
    model = re.sub(r"^solar-(pro|mini)-(\d)\b", r"solar-\1\2", model)
    return re.sub(r"-(query|passage)\b", "", model)


UPSTAGE = Provider(
    name="upstage",
    featured_as="Upstage",
    base_url="https://api.upstage.ai",
    hosts=r"(kr\.)?api\.upstage\.ai",
    path_segments=("solar",),
    models="solar-",
    billing_zone="Asia/Seoul",
    auth=Auth(key_prefixes=("up_",)),
    clients=Clients(base_url_variables={"UPSTAGE_API_BASE": None}),
    quirks=Quirks(has_exact_reasoning_count=True),
    signature=Signature(models=r"solar-[\w.-]+|embedding-(query|passage)"),
    prices=PriceRules(bundled_file=Path(__file__).with_suffix(".toml"), bundled_name=_bundled_name),
    savings=SavingsRules(
        families=(ModelFamily(r"solar-(?P<size>[a-z]+)-?(?P<version>\d)", ("pro", "mini")),)
    ),
)
