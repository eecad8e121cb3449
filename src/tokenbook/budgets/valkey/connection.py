"""The connection that calls wait on. A proxy's event loop never waits for it to be made."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import valkey

from tokenbook.config.service_url import ServiceUrl
from tokenbook.model.errors import LedgerError

_TAKE = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then return redis.call('DEL', KEYS[1]) end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
_PROCESS = os.urandom(8).hex()


def take_lease(client: Any, name: str, holder: object, length_ms: int) -> bool:
    """Take or renew it for `holder`, an object of this process. A length of 0 gives it up."""
    owner = f"{_PROCESS} {os.getpid()} {id(holder)}"
    return bool(client.eval(_TAKE, 1, f"tokenbook:lease:{name}", owner, length_ms))


WAIT_SECONDS = 2


def make_client(service: ServiceUrl, wait_seconds: float = WAIT_SECONDS) -> Any:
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


def server_error(service: ServiceUrl, cause: object) -> LedgerError:
    """Callers of the proxy are shown it, so it does not say where the server is."""
    words = service.redact(cause).replace(f"{service.host}:{service.port}", "it")
    words = words.replace(f"'{service.host}'", "its name").removesuffix(".")
    return LedgerError(f"The server in `counters` cannot be used: {words}.")


@contextmanager
def as_ledger_errors(service: ServiceUrl) -> Iterator[None]:
    try:
        yield
    except (valkey.ValkeyError, OSError) as error:
        raise server_error(service, error) from None


# What a proxy allows one answer, and each of several in a row, before it hangs up.
STALL_SECONDS = 0.25
SLOW_SECONDS, SLOW_ANSWERS = 0.05, 5
# Each stall doubles the pause before the next connection, unless the last one lived this long.
_LONGEST_PAUSE_SECONDS = 30
_MOST_UNREAD = 64
_MOST_UNSENT = 10_000

Arguments = tuple[str | int, ...]


class ScriptConnection:
    """Runs one script, whose first argument is the id of the server's present run."""

    def __init__(
        self, service: ServiceUrl, script: str, keys: tuple[str, ...], is_tended: bool
    ) -> None:
        """If `is_tended`, only `tend` connects, and another thread calls it now and then."""
        self._service, self._script, self._keys, self._is_tended = service, script, keys, is_tended
        self._pool = make_client(
            service, STALL_SECONDS if is_tended else WAIT_SECONDS
        ).connection_pool
        self._reset()

    def _reset(self) -> None:
        self._pid, self._mutex = os.getpid(), threading.Lock()
        self._connection: Any = None
        self._unsent: deque[Arguments] = deque(maxlen=_MOST_UNSENT)
        self._unread: deque[Arguments] = deque()
        self._trouble = str(server_error(self._service, "it has not been reached yet"))
        self._connected_at = self._paused_until = self._pause = 0.0
        self._slow_answers = 0

    def ask(self, *arguments: str | int) -> Any:
        if not self._is_tended:
            self._connect()
        with self._mutex:
            answer = self._exchange(arguments)
        if self._unsent:
            self._flush()
        return answer

    def tell(self, *arguments: str | int) -> None:
        """For what may be told twice. It is kept until the server has had it, and never raises."""
        self._unsent.append(arguments)
        if self._pid == os.getpid():
            self._flush()

    def tend(self) -> None:
        """Connect, or find out that the connection has gone, so that no call has to."""
        self._ping()
        self._connect()
        self._flush()

    def close(self) -> None:
        self._ping()
        self._connection = None

    def _ping(self) -> None:
        if self._pid == os.getpid():  # A forked child leaves its parent's connection alone.
            with suppress(LedgerError), self._mutex:
                self._exchange(("ping",))

    def _connect(self) -> None:
        if self._pid != os.getpid():
            self._reset()
        if self._connection:
            return
        if monotonic() < self._paused_until:
            raise LedgerError(self._trouble)
        connection = self._pool.connection_class(**self._pool.connection_kwargs)
        began = monotonic()
        try:
            with as_ledger_errors(self._service):
                connection.send_command("SCRIPT", "LOAD", self._script)
                script = connection.read_response()
                connection.send_command("INFO", "server")
                run_id = connection.read_response().partition("run_id:")[2].partition("\r")[0]
        except LedgerError as error:
            self._trouble, self._paused_until = str(error), 2 * monotonic() - began
            raise
        with self._mutex:
            if not self._connection:
                self._head = "EVALSHA", script, len(self._keys), *self._keys, run_id
                self._connection, self._connected_at = connection, monotonic()

    def _flush(self) -> None:
        # Never waited for: a finalizer can end a call while its thread is in here.
        if self._connection and self._mutex.acquire(blocking=False):
            try:
                with suppress(LedgerError):
                    self._exchange(None)
            finally:
                self._mutex.release()

    def _exchange(self, question: Arguments | None) -> Any:
        """A proxy reads the answers to what it has told along with that of its next question."""
        if not (connection := self._connection):
            raise LedgerError(self._trouble)
        began, answer = monotonic(), None
        try:
            while self._unsent:
                self._unread.append(self._unsent.popleft())
                connection.send_command(*self._head, *self._unread[-1])
                if len(self._unread) >= _MOST_UNREAD or not self._is_tended:
                    self._read_unread()
            if question:
                connection.send_command(*self._head, *question)
                self._read_unread()
                answer = connection.read_response()
        except (valkey.ValkeyError, OSError) as error:
            self._hang_up(error, isinstance(error, valkey.TimeoutError))
            raise LedgerError(self._trouble) from None
        except BaseException:  # As by Ctrl-C. Later answers would go to the wrong questions.
            self._hang_up("a request was interrupted", has_stalled=False)
            raise
        if question and self._is_tended:
            self._slow_answers = self._slow_answers + 1 if monotonic() - began > SLOW_SECONDS else 0
            if self._slow_answers >= SLOW_ANSWERS:
                self._hang_up(f"its answers take over {SLOW_SECONDS * 1000:.0f} ms", True)
        return answer

    def _read_unread(self) -> None:
        while self._unread:
            with suppress(valkey.ResponseError):  # Told again, it would only fail again.
                self._connection.read_response()
            self._unread.popleft()

    def _hang_up(self, cause: object, has_stalled: bool) -> None:
        self._connection.disconnect()
        self._connection, self._slow_answers = None, 0
        self._trouble = str(server_error(self._service, cause))
        self._unsent.extendleft(reversed(self._unread))
        self._unread.clear()
        if has_stalled:
            was_steady = monotonic() - self._connected_at > _LONGEST_PAUSE_SECONDS
            self._pause = min(max(0 if was_steady else 2 * self._pause, 1), _LONGEST_PAUSE_SECONDS)
            self._paused_until = monotonic() + self._pause
