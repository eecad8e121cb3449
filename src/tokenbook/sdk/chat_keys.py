"""Which of the program's keys the in-process client sends to an account."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from tokenbook.config.settings import Account
from tokenbook.metering.own_proxies import is_own_proxy
from tokenbook.model.errors import InputError, suggest
from tokenbook.providers.registry import PROVIDERS
from tokenbook.translate.routing import KEYLESS, invalid_key, key_issuer


class ChatKeys:
    def __init__(self, given: Mapping[str, str], accounts: list[Account], home: Path) -> None:
        self._home = home
        self.given: dict[str, str] = {}
        names = [account.path_name for account in accounts]
        for name, key in given.items():
            if name not in names:
                raise InputError(
                    f"keys: there is no provider {name[:20]!r}. {suggest(name, names)}"
                )
            if not (isinstance(key, str) and key.strip()):
                raise InputError(f"keys[{name!r}] is empty, or is not text.")
            self.given[name] = key.strip()  # One read from a file ends in a line break.

    def key_for(self, account: Account, sdk_key: str | None, own_url: str | None) -> str | None:
        """`own_url` is the base URL that the program gave the SDK, if it gave one."""
        name, provider = account.path_name, account.provider.name
        if name in self.given:
            return self.given[name]
        host = self._host_of(own_url) if own_url and name != "openai" else None
        # The SDK's key was meant for the SDK's host, or for OpenAI if it is from OpenAI's variable.
        is_its_host = host is not None and host == urlsplit(account.base_url or "").netloc
        is_from_variable = sdk_key == os.environ.get("OPENAI_API_KEY")
        is_its_own = is_its_host or key_issuer(sdk_key or "") == provider
        if host is None and (provider == "openai" or not is_from_variable):
            return sdk_key
        if is_its_own and not is_from_variable:
            return sdk_key
        variable = f"{name}_API_KEY".upper().replace("-", "_")
        for each in (variable, "GOOGLE_API_KEY") if name == "gemini" else (variable,):
            if key := os.environ.get(each, "").strip():
                return key
        if is_its_own or not sdk_key:
            return sdk_key
        if provider == KEYLESS or provider not in PROVIDERS:
            return None  # A server of the user's own may need none.
        whose = "from OPENAI_API_KEY" if is_from_variable else "for its own base_url"
        raise invalid_key(
            f"the client's key is {whose}, so nothing was sent to {name}. "
            f"Set {variable}, or give the HTTP client keys={{{name!r}: ...}}."
        )

    def _host_of(self, own_url: str) -> str | None:
        """None for our own proxy, which has no key and only stands in for OpenAI."""
        url = urlsplit(own_url)
        is_ours = url.port and is_own_proxy(self._home, url.hostname or "", url.port)
        return None if is_ours else url.netloc
