"""Tells whose a secret is, from a copy of the keys that is at most half a second old."""

import logging
from contextlib import suppress
from pathlib import Path
from time import monotonic

from tokenbook.config.logs import ErrorLogger
from tokenbook.keys.key import Key, Use, hash_of
from tokenbook.keys.store import KEYS_FILE, read_keys
from tokenbook.model.errors import Denied, SettingsError
from tokenbook.model.periods import now_ms

RELOAD_SECONDS = 0.5
_ONLY = {
    "calls": "is for calls, and cannot sign in. Make one with `tokenbook keys create NAME "
    "--dashboard`",
    "ledger": "can only send rows and spans to the ledger",
    "dashboard": "can only sign in to the dashboard",
}

log = logging.getLogger(__name__)


class Keyring:
    """Safe to share between threads. No message quotes a secret."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._by_hash: dict[str, Key] | None = None
        self._stamp: tuple[int, int, int] | None = None
        self._fresh_until = 0.0
        self._complaint = ErrorLogger(log)

    def check(self, secret: str, use: Use) -> Key:
        """Raises Denied: 401 for a key that is not valid, and 403 for one with another use."""
        return self.check_hash(hash_of(secret), use)

    def check_hash(self, hashed: str, use: Use) -> Key:
        """The same, for a session or a socket that outlasts the request that brought its key."""
        key = self._current().get(hashed)
        if key is None:
            raise Denied(401, "invalid_api_key", "this key was not issued by this server.")
        if (state := key.state(now_ms())) != "active":
            was = "has expired" if state == "expired" else "was revoked"
            raise Denied(401, f"key_{state}", f"the key {key.name} {was}. Ask for a new one.")
        if key.use != use and (key.use, use) != ("calls", "ledger"):
            raise Denied(403, "key_not_allowed", f"the key {key.name} {_ONLY[key.use]}.")
        return key

    def _current(self) -> dict[str, Key]:
        if (now := monotonic()) >= self._fresh_until:
            self._reload()
            self._fresh_until = now + RELOAD_SECONDS
        if (keys := self._by_hash) is None:
            raise Denied(503, "keys_unreadable", "the server's file of keys cannot be read.")
        return keys

    def _reload(self) -> None:
        stamp = None
        with suppress(OSError):
            stat = (self._home / KEYS_FILE).stat()
            stamp = stat.st_ino, stat.st_mtime_ns, stat.st_size
        if stamp != self._stamp or self._by_hash is None:
            # The last good keys do not stay in force: the change may have been a revocation.
            keys = None
            with self._complaint.about(SettingsError):
                keys = {key.hash: key for key in read_keys(self._home)}
            self._by_hash, self._stamp = keys, stamp
