"""Connections to the server that `counters` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import valkey

from tokenbook.config.service_url import Service
from tokenbook.model.errors import LedgerError

WAIT_SECONDS = 2


def client_of(service: Service, wait_seconds: float = WAIT_SECONDS) -> Any:
    """It connects when first used. The library types each reply as maybe awaitable, hence Any."""
    return valkey.Valkey(
        service.host,
        service.port,
        int(service.database),
        service.password,
        username=service.user,
        ssl=service.uses_tls,
        ssl_check_hostname=True,
        socket_timeout=wait_seconds,
        socket_connect_timeout=WAIT_SECONDS,
        decode_responses=True,
    )


def failure(service: Service, cause: object) -> LedgerError:
    """Callers of the proxy are shown it, so it does not say where the server is."""
    words = service.scrubbed(cause).replace(f"{service.host}:{service.port}", "it")
    words = words.replace(f"'{service.host}'", "its name").removesuffix(".")
    return LedgerError(f"The server in `counters` cannot be used: {words}.")


@contextmanager
def explained(service: Service) -> Iterator[None]:
    try:
        yield
    except (valkey.ValkeyError, OSError) as error:
        raise failure(service, error) from None
