"""The connection to ClickHouse, and its schema. Every failure becomes a LedgerError."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tokenbook.config.service_url import ServiceUrl
from tokenbook.ledger.database import migrations_beside
from tokenbook.model.errors import LedgerError

if TYPE_CHECKING:
    from clickhouse_connect.driver.httpclient import HttpClient
    from urllib3 import PoolManager

MIGRATIONS = migrations_beside(__file__)
OLDEST_VERSION = "25.3"
# A server gets this long to show that it is there, and then much longer for each answer.
GREETING_SECONDS = 5
ANSWER_SECONDS = 300

# What the statements count on, whatever the server's profile says.
_SETTINGS = {
    "cast_keep_nullable": 1,
    "prefer_column_name_to_alias": 1,
    "enable_positional_arguments": 1,
    "use_query_condition_cache": 0,
    "use_query_cache": 0,
    "use_skip_indexes_if_final": 0,
    "do_not_merge_across_partitions_select_final": 1,
    # What has been inserted must be there for the next read.
    "async_insert": 0,
    "select_sequential_consistency": 1,
    "max_partitions_per_insert_block": 0,
    "max_query_size": 2**26,
    # A limit that is met must be an error, and never a part of the answer.
    **{
        f"{limit}_overflow_mode": "throw"
        for limit in ("read", "result", "group_by", "sort", "set", "timeout")
    },
}
_BINARY: dict[str, Any] = dict.fromkeys(("prefixes", "marks"), "bytes")
_NOT_THERE = ("UNKNOWN_TABLE", "UNKNOWN_DATABASE")
_REFUSED = ("AUTHENTICATION_FAILED", "REQUIRED_PASSWORD")

# It logs each failure that it also raises.
logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)


class _Kept(threading.local):
    """A new client asks the server three questions, so each thread keeps its own."""

    def __init__(self) -> None:
        self.clients: dict[tuple[int, str, str | None], HttpClient] = {}


_kept = _Kept()


def _new_pool() -> "PoolManager":
    from urllib3 import PoolManager

    class Pool(PoolManager):
        def request(self, *arguments: Any, **options: Any) -> Any:
            # It would log each retry, twice a second for as long as an outage lasts.
            options["retries"] = False
            return super().request(*arguments, **options)

    return Pool()


class ClickHouseClient:
    def __init__(self, service: ServiceUrl) -> None:
        service.require_client()
        self.service = service
        self._column_types: dict[str, Any] = {}

    def fetch(self, sql: str, seconds: float = ANSWER_SECONDS) -> list[tuple[Any, ...]]:
        with self._explained_failures():
            return self._query(sql, seconds)

    def command(self, sql: str, seconds: float = ANSWER_SECONDS) -> None:
        with self._explained_failures():
            self._client(seconds).command(sql)

    def insert(self, table: str, names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """As one block, which ClickHouse stores whole or not at all in each partition."""
        if not rows:
            return
        with self._explained_failures():
            client = self._client(ANSWER_SECONDS)
            types = self._column_types.get(table)
            context = client.create_insert_context(
                table, names, column_types=types, column_oriented=True
            )
            self._column_types[table] = context.column_types
            context.req_block_size = len(rows)
            columns = list(zip(*rows, strict=True))
            try:
                client.insert(data=columns, context=context)
            finally:
                columns.clear()  # The context is a cycle, and would keep them until collected.

    def ledger_id(self, may_create: bool, upgrade_rows: Callable[[int], None]) -> str | None:
        """Bring the schema up to date, and return the id that tells this ledger from all others.

        `upgrade_rows` rewrites the rows of the old records that were stored since a Unix time.
        """
        with self._explained_failures():
            ledger_id, version = self._about()
            if version > len(MIGRATIONS):
                raise LedgerError(
                    f"{self.service} was written by a newer tokenbook. Upgrade tokenbook to use it."
                )
            if version < len(MIGRATIONS) and (ledger_id or may_create):
                self._migrate(ledger_id, version, upgrade_rows)
                ledger_id, _ = self._about()
            return ledger_id

    def _about(self) -> tuple[str | None, int]:
        from clickhouse_connect.driver.exceptions import DatabaseError

        try:
            ((ledger_id, version),) = self._query("SELECT * FROM about_ledger", GREETING_SECONDS)
        except DatabaseError as error:
            if error.name not in _NOT_THERE:
                raise
            return None, 0
        return ledger_id, version

    def _migrate(
        self, ledger_id: str | None, version: int, upgrade_rows: Callable[[int], None]
    ) -> None:
        """Each statement can be run twice, as several proxies may start at once."""
        client, database = self._client(ANSWER_SECONDS), self.service.database
        if not client.min_version(OLDEST_VERSION):
            raise LedgerError(
                f"{self.service} runs ClickHouse {client.server_version}, and tokenbook needs "
                f"{OLDEST_VERSION} or later."
            )
        # Asked first, since a user who may use a database need not be allowed to create it.
        if not client.command(f"EXISTS DATABASE `{database}`", use_database=False):
            client.command(f"CREATE DATABASE IF NOT EXISTS `{database}`", use_database=False)
        for migration in MIGRATIONS[version:]:
            for statement in migration.read_text("utf-8").split(";\n"):
                client.command(statement)
        ((began,),) = self._query("SELECT toUnixTimestamp(now())", ANSWER_SECONDS)
        upgrade_rows(0)  # Before the new version is recorded, so that a crash cannot skip it.
        # Of those who create it at once, one wins, and all then read the same id.
        create = "CREATE OR REPLACE VIEW" if ledger_id else "CREATE VIEW IF NOT EXISTS"
        client.command(
            f"{create} about_ledger AS SELECT '{ledger_id or os.urandom(8).hex()}' AS id, "
            f"{len(MIGRATIONS)} AS schema_version"
        )
        upgrade_rows(began)  # Older releases could still write until the version changed.

    def _query(self, sql: str, seconds: float) -> list[tuple[Any, ...]]:
        found = self._client(seconds).query(sql, column_formats=_BINARY)
        return list(map(tuple, found.result_rows))

    def _client(self, seconds: float) -> "HttpClient":
        from clickhouse_connect.driver.httpclient import HttpClient
        from urllib3 import Timeout

        service = self.service
        key = os.getpid(), str(service), service.password
        if key not in _kept.clients:
            _kept.clients[key] = HttpClient(
                "https" if service.uses_tls else "http",
                service.host,
                service.port,
                service.user or "default",
                service.password or "",
                database=None,
                compress="lz4",
                query_retries=0,
                connect_timeout=GREETING_SECONDS,
                send_receive_timeout=GREETING_SECONDS,
                client_name="tokenbook",
                settings=_SETTINGS,
                pool_mgr=_new_pool(),
                autogenerate_session_id=False,
            )
        client = _kept.clients[key]
        client.database = service.database
        client.timeout = Timeout(connect=GREETING_SECONDS, read=seconds)
        return client

    @contextmanager
    def _explained_failures(self) -> Iterator[None]:
        from clickhouse_connect.driver.exceptions import ClickHouseError
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (ClickHouseError, HTTPError, OSError) as error:
            raise LedgerError(self.service.redact(self._explain(error))) from None

    def _explain(self, error: BaseException) -> str:
        from urllib3.exceptions import HTTPError

        service = self.service
        if getattr(error, "name", None) in _REFUSED:
            return (
                f"{service} refuses the user or the password. Give the user in `store`, and the "
                f"password in {service.kind.password_variable}."
            )
        if "Int128 cannot be safely converted" in str(error):
            return "A total is too large for the ledger's 64-bit integers."
        if any(isinstance(each, (HTTPError, OSError)) for each in (error, error.__cause__)):
            while cause := error.__cause__ or error.__context__:
                error = cause
            reason = getattr(error, "strerror", None) or error
            return (
                f"The ledger in {service} cannot be reached: {reason}. "
                "New calls wait in the journal until it can."
            )
        # The server goes on to quote the statement.
        words = re.split(r"\n|: [Ww]hile |\.? In (?:scope|query) ", str(error))[0]
        words = words.rpartition("DB::Exception: ")[2]
        return f"The ledger in {service} cannot be used: {words[:400].rstrip('.')}."
