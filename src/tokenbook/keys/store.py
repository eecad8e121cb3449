"""Stores virtual keys and authenticates their secrets.

The file is replaced atomically, so only writers need a lock.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import filelock
import msgspec
from msgspec.structs import replace

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder, write_private_file
from tokenbook.config.logs import ErrorLogger
from tokenbook.keys.key import KEY_PREFIX, KeyUse, VirtualKey, hash_secret
from tokenbook.model.errors import InputError, Rejection, SettingsError, suggest
from tokenbook.model.periods import now_ms

KEYS_FILE = "keys.json"
_is_name = re.compile(r"\w[\w.@+-]{0,63}").fullmatch
RELOAD_SECONDS = 0.5
_WRONG_USE = {
    "calls": "is for calls, and cannot sign in. Make one with `tokenbook keys create NAME "
    "--dashboard`",
    "ledger": "can only send rows and spans to the ledger",
    "dashboard": "can only sign in to the dashboard",
}

log = logging.getLogger(__name__)


def read_keys(home: Path) -> list[VirtualKey]:
    file = home / KEYS_FILE
    try:
        return msgspec.json.decode(file.read_bytes(), type=list[VirtualKey])
    except FileNotFoundError:
        return []
    except OSError as error:
        raise SettingsError(f"{file} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SettingsError(
            f"{file} is damaged, so no key is accepted: {error}. "
            "Restore it, or delete it and create the keys again."
        ) from None


def create_key(home: Path, name: str, **fields: Any) -> tuple[VirtualKey, str]:
    """Return the new key and its secret, which is not stored. `fields` are those of the key."""
    if not _is_name(name) or name.startswith(KEY_PREFIX):
        raise InputError(
            "A key's name has up to 64 letters, digits and _.@+- and does not begin with "
            f"{KEY_PREFIX}. Write it like search-service."
        )
    secret = KEY_PREFIX + os.urandom(24).hex()
    key = VirtualKey(name=name, hash=hash_secret(secret), created_ms=now_ms(), **fields)
    with _editing_keys(home) as keys:
        if any(old.name == name and old.state(key.created_ms) == "active" for old in keys):
            raise InputError(
                f"There is already a key named {name}. Choose another name, or revoke that one."
            )
        keys.append(key)
    return key, secret


def revoke_key(home: Path, name_or_secret: str) -> VirtualKey:
    """The secret is accepted too, so that a leaked key can be revoked without knowing its name."""
    hashed = hash_secret(name_or_secret)
    with _editing_keys(home) as keys:
        # If several keys have had this name, only the last can be active.
        for index, key in reversed(list(enumerate(keys))):
            if name_or_secret == key.name or hashed == key.hash:
                keys[index] = replace(key, revoked_ms=key.revoked_ms or now_ms())
                return keys[index]
        if name_or_secret.startswith(KEY_PREFIX):
            raise InputError(f"That key was not issued in {home}.")
        names = sorted({key.name for key in keys})
        fix = suggest(name_or_secret, names) if names else "None has been created."
        raise InputError(f"There is no key of that name. {fix}")


@contextmanager
def _editing_keys(home: Path) -> Iterator[list[VirtualKey]]:
    file = (home / KEYS_FILE).resolve()  # Several proxies may link to one.
    try:
        make_private_folder(home)
        with filelock.FileLock(file.with_suffix(".lock"), timeout=30, mode=OWNER_ONLY_FILE):
            keys = read_keys(home)
            yield keys
            write_private_file(file, msgspec.json.format(msgspec.json.encode(keys)), durable=True)
    except OSError as error:
        raise SettingsError(f"{file} cannot be written: {error.strerror or error}.") from None


class Keyring:
    """Authenticates secrets against a cached copy of the keys. It is thread-safe."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._by_hash: dict[str, VirtualKey] | None = None
        self._file_version: tuple[int, int, int] | None = None
        self._fresh_until = 0.0
        self._errors = ErrorLogger(log)

    def check(self, secret: str, use: KeyUse) -> VirtualKey:
        """Raises Rejection: 401 for an invalid key, and 403 for a key that has another use."""
        return self.authenticate_hash(hash_secret(secret), use)

    def authenticate_hash(self, hashed: str, use: KeyUse) -> VirtualKey:
        """Like `check`, for a session or a socket that outlasts the request that sent its key."""
        if (now := monotonic()) >= self._fresh_until:
            self._reload()
            self._fresh_until = now + RELOAD_SECONDS
        if (keys := self._by_hash) is None:
            raise Rejection(503, "keys_unreadable", "the server's file of keys cannot be read.")
        if (key := keys.get(hashed)) is None:
            raise Rejection(401, "invalid_api_key", "this key was not issued by this server.")
        if (state := key.state(now_ms())) != "active":
            status = "has expired" if state == "expired" else "was revoked"
            raise Rejection(401, f"key_{state}", f"the key {key.name} {status}. Ask for a new one.")
        if key.use != use and (key.use, use) != ("calls", "ledger"):
            raise Rejection(403, "key_not_allowed", f"the key {key.name} {_WRONG_USE[key.use]}.")
        return key

    def _reload(self) -> None:
        version = None
        with suppress(OSError):
            stat = (self._home / KEYS_FILE).stat()
            version = stat.st_ino, stat.st_mtime_ns, stat.st_size
        if version != self._file_version or self._by_hash is None:
            # If the file is unreadable the old keys are dropped, since one may have been revoked.
            keys = None
            with self._errors.catching(SettingsError):
                keys = {key.hash: key for key in read_keys(self._home)}
            self._by_hash, self._file_version = keys, version
