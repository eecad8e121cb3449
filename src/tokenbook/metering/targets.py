"""Tells from a recorded URL whose call it was."""

from http import HTTPMethod
from urllib.parse import urlsplit

import msgspec

from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError
from tokenbook.providers.registry import LOOPBACK_HOSTS, Provider, identify_host, provider_named
from tokenbook.wire.routes import Endpoint, endpoint_for


class Target(msgspec.Struct, frozen=True):
    provider: Provider
    # None unless the URL is one account's alone.
    account: str | None
    region: str | None
    endpoint: Endpoint | None


def find_target(accounts: list[Account], method: str, address: str) -> Target:
    method, address = method.strip().upper(), address.strip()
    if method not in HTTPMethod.__members__:
        raise InputError(f"`method` {method[:20]!r} is not an HTTP method; write POST or GET")
    try:
        url = urlsplit(address)
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host:
        raise InputError("`url` has no host; write it like https://api.openai.com/v1/responses")
    known, region = identify_host(host, port)
    path = url.path
    matching = [a for a in accounts if a.base_url and address.startswith(f"{a.base_url}/")]
    if not matching and not known and host in LOOPBACK_HOSTS:
        # Recorded on its way to our own proxy.
        first, _, rest = path.lstrip("/").partition("/")
        matching = [account for account in accounts if account.path_name == first]
        path = f"/{rest}" if matching else path
    providers = {account.provider for account in matching}
    provider = providers.pop() if len(providers) == 1 else known or provider_named(host)
    # The default account's URL says little: any key can have been used with it.
    named = matching[0] if len(matching) == 1 and matching[0].path_name != provider.name else None
    account = named or next((a for a in accounts if a.path_name == provider.name), None)
    region = (account.settings.region if account else None) or region
    endpoint = endpoint_for(provider.name, method, path)
    return Target(provider, named.name if named else None, region, endpoint)
