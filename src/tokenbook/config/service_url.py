"""Parses the URLs in `store` and `counters`, and keeps their passwords out of messages."""

import os
import re
from importlib.util import find_spec
from urllib.parse import quote, unquote, urlsplit

import msgspec

from tokenbook.model.errors import SettingsError


class ServiceKind(msgspec.Struct, frozen=True):
    """Describes a setting that names a server, and the client package that it needs."""

    setting: str
    # Each scheme with its default port. A further "s" at the end means TLS.
    schemes: dict[str, int]
    database_pattern: str
    default_database: str
    example: str
    extra: str
    module: str

    @property
    def password_variable(self) -> str:
        return f"TOKENBOOK_{self.setting.upper()}_PASSWORD"


STORE = ServiceKind(
    setting="store",
    schemes={"clickhouse": 8123, "clickhouses": 8443},
    database_pattern=r"[A-Za-z_][A-Za-z0-9_]{0,99}",
    default_database="tokenbook",
    example="clickhouse://user@host:8123/tokenbook",
    extra="clickhouse",
    module="clickhouse_connect",
)
COUNTERS = ServiceKind(
    setting="counters",
    schemes={"redis": 6379, "rediss": 6379, "valkey": 6379, "valkeys": 6379},
    database_pattern=r"[0-9]{1,5}",
    default_database="0",
    example="redis://host:6379/0",
    extra="valkey",
    module="valkey",
)


class ServiceUrl(msgspec.Struct, frozen=True):
    """The address of a shared server. `str` and `repr` leave out its password."""

    kind: ServiceKind
    scheme: str
    host: str
    port: int
    database: str
    user: str | None
    url_password: str | None

    @property
    def password(self) -> str | None:
        return self.url_password or os.environ.get(self.kind.password_variable) or None

    @property
    def uses_tls(self) -> bool:
        return self.scheme[:-1] in self.kind.schemes

    def __repr__(self) -> str:
        user = f"{quote(self.user, safe='')}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{user}{host}:{self.port}/{self.database}"

    def redact(self, text: object) -> str:
        """Remove the password from a library's or a server's message."""
        return str(text).replace(self.password, "***") if self.password else str(text)

    def require_client(self) -> None:
        if not find_spec(self.kind.module):
            raise SettingsError(
                f"`{self.kind.setting}` needs a package that is not installed. "
                f"In tokenbook's clone, run: pip install '.[{self.kind.extra}]'"
            )


def parse_service_url(url: str, kind: ServiceKind) -> ServiceUrl:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
        database = parts.path.removeprefix("/") or kind.default_database
        is_plain = not (parts.query or parts.fragment or port == 0)
        is_named = re.fullmatch(r"[\w.:-]+", host) and re.fullmatch(kind.database_pattern, database)
        if parts.scheme in kind.schemes and is_plain and is_named:
            user, password = (text and unquote(text) for text in (parts.username, parts.password))
            port = port or kind.schemes[parts.scheme]
            return ServiceUrl(kind, parts.scheme, host, port, database, user or None, password)
    except ValueError:
        pass
    # The URL is not quoted, because an invalid one may have its password anywhere.
    raise SettingsError(
        f'{kind.setting}: write it like "{kind.example}", with no query, and with '
        f"{kind.example.partition(':')[0]}s:// for TLS. Put a password in "
        f"{kind.password_variable}, or percent-encoded in the URL as user:password@host."
    )
