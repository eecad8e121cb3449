"""Amazon Bedrock's profile."""

from tokenbook.providers.anthropic import claude_cache_rule
from tokenbook.providers.profile import (
    Auth,
    Clients,
    PriceRules,
    Provider,
    Quirks,
    SavingsRules,
    Signature,
)

BEDROCK = Provider(
    name="bedrock",
    hosts=r"bedrock-(runtime(-fips)?\..+\.amazonaws\.com|mantle\..+\.api\.aws)",
    has_private_endpoints=True,
    error_shape="bedrock",
    chat_path="/openai/v1/chat/completions",
    resells=("openai", "anthropic"),
    auth=Auth(secret_headers=("x-amz-security-token",), safe_headers=("x-amzn-bedrock-",)),
    clients=Clients(
        user_agent="Botocore",
        is_general_purpose=True,
        span_names=("aws.bedrock", "aws", "aws_bedrock", "amazon-bedrock"),
    ),
    # Only the requested id tells a global model from a regional one, which costs more.
    quirks=Quirks(prices_by_requested_model=True, request_id_header="x-amzn-requestid"),
    signature=Signature(id_prefix="msg_bdrk_"),
    prices=PriceRules(tables=("aws",)),
    savings=SavingsRules(
        cache_rule=lambda model: claude_cache_rule(model) if "claude" in model else None,
        slow_tiers=("batch",),
    ),
)
