"""A run's proxy when TOKENBOOK_SERVER is set: its rows and holds go there, as a tracker's do."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from tokenbook.config.settings import Settings
from tokenbook.metering.tags import Tags
from tokenbook.proxy.app import Proxy
from tokenbook.proxy.auth import Authenticator
from tokenbook.remote.server import RemoteServer
from tokenbook.sdk.process import Bookkeeper
from tokenbook.sdk.scope_cost import Spent
from tokenbook.sdk.team_books import TeamBooks


@asynccontextmanager
async def serving_for_team(
    home: Path,
    server: RemoteServer,
    settings: Settings,
    listener: socket.socket,
    tags: Tags,
    spent: Spent,
) -> AsyncIterator[None]:
    with closing(TeamBooks(home, server)) as books:
        books.connect()
        keeper = Bookkeeper(books)
        keeper.tags, keeper.listeners = tags, (spent,)
        async with Proxy(settings, keeper.door(), Authenticator(home)).listening(listener):
            yield
