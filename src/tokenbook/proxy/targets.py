"""Where each provider's calls go. It comes from the settings, never from a request."""

import urllib.request
from contextlib import suppress

from yarl import URL

from tokenbook.config.settings import Account, Settings
from tokenbook.metering.recorder import Destination
from tokenbook.model.errors import SettingsError
from tokenbook.providers.registry import identify_host


class Target(Destination, frozen=True, kw_only=True):
    url: URL
    configured: Account
    # The outbound proxy, if the environment names one.
    via: URL | None


def targets(settings: Settings) -> dict[str, Target]:
    """By the name that starts a path. A provider whose host only the user knows may have none."""
    return {a.path_name: _target(a, URL(a.base_url)) for a in settings.accounts() if a.base_url}


def _target(account: Account, url: URL) -> Target:
    region = identify_host(url.host or "")[1]
    return Target.of(account, region, url=url, configured=account, via=_outbound_proxy(url))


def _outbound_proxy(url: URL) -> URL | None:
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or (proxies.get("all") if url.scheme == "https" else None)
    if not address or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    with suppress(ValueError):
        via = URL(address if "://" in address else f"http://{address}")
        if via.scheme in ("http", "https") and via.host:
            return via
    raise SettingsError(
        f"The proxy set for {url.scheme} in the environment is not an http:// or https:// address. "
        f"Correct {url.scheme.upper()}_PROXY, or add {url.host} to NO_PROXY."
    )
