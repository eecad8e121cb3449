"""A run's proxy when TOKENBOOK_SERVER is set: its rows and holds go there, as a tracker's do."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from tokenbook.capture.proxy.app import Proxy
from tokenbook.capture.proxy.reception import Reception
from tokenbook.capture.tags import Tags
from tokenbook.capture.team.server import Server
from tokenbook.capture.tracker.process import Bookkeeper
from tokenbook.capture.tracker.spent import Spent
from tokenbook.capture.tracker.team_books import TeamBooks
from tokenbook.core.settings import Settings


@asynccontextmanager
async def serving_for_team(
    home: Path,
    server: Server,
    settings: Settings,
    listener: socket.socket,
    tags: Tags,
    spent: Spent,
) -> AsyncIterator[None]:
    with closing(TeamBooks(home, server)) as books:
        books.connect()
        keeper = Bookkeeper(books)
        keeper.tags, keeper.listeners = tags, (spent,)
        async with Proxy(settings, keeper.door(), Reception(home)).listening(listener):
            yield
