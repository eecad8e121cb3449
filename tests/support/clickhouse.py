"""ClickHouse for tests: its real engine in a process of its own, or a server that is named."""

import os
import subprocess
import sys
from datetime import UTC
from pathlib import Path

import psutil
import pytest

from tests.support.records import unchanged
from tokenbook.config.service_url import STORE, parse_service_url
from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.opening import open_ledger

# As in clickhouse://user:password@127.0.0.1:8123. Tests make and drop databases of their own.
SERVER_VARIABLE = "TEST_CLICKHOUSE_URL"
# Planted: no output, log or file but the settings may have it.
PASSWORD = "planted-store-password"


class ClickHouse:
    """`with ClickHouse(folder) as engine:` and then `store = "{engine.new_url()}"`."""

    def __init__(self, folder):
        self.folder, self.port, self.process = Path(folder), 0, None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def base_url(self):
        return f"clickhouse://tester:{PASSWORD}@127.0.0.1:{self.port}"

    def new_url(self):
        """Of a ledger that does not exist yet."""
        return f"{self.base_url}/tokenbook_test_{os.urandom(6).hex()}"

    def start(self):
        """Again on the same port, with the same data."""
        if sys.platform == "win32":
            pytest.skip(f"chdb does not run on Windows. Name a server in {SERVER_VARIABLE}.")
        program = Path(__file__).with_name("clickhouse_server.py")
        command = [sys.executable, "-P", program, self.folder, str(self.port), PASSWORD]
        self.process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
        with self.process.stdout as lines:
            self.port = int(lines.readline())

    def stop(self):
        """As kill -9 does. `process.suspend()` makes it hang instead."""
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()


class NamedClickHouse:
    """A real server, which cannot be stopped."""

    def __init__(self, base_url):
        self.base_url, self._urls = base_url.rstrip("/"), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for url in self._urls:
            database = parse_service_url(url, STORE).database
            server_at(f"{self.base_url}/default").command(f"DROP DATABASE IF EXISTS {database}")

    def new_url(self):
        self._urls.append(ClickHouse.new_url(self))
        return self._urls[-1]


def shared_clickhouse(folder):
    named = os.environ.get(SERVER_VARIABLE)
    return NamedClickHouse(named) if named else ClickHouse(folder)


def server_at(url):
    """For SQL of a test's own: `.ask(sql)` and `.command(sql)`."""
    return ClickHouseClient(parse_service_url(url, STORE))


def ledger_at(home, url, zone=UTC, price=unchanged):
    """Opens it. The URL is None for SQLite."""
    return open_ledger(home, zone, price, service=url and parse_service_url(url, STORE))


def use_store(home, url):
    """Puts `store` at the top of the home folder's settings, or with None takes it out."""
    file = home / "tokenbook.toml"
    lines = file.read_text().splitlines(True) if file.exists() else []
    rest = "".join(line for line in lines if not line.startswith("store ="))
    file.write_text((f'store = "{url}"\n' if url else "") + rest)
