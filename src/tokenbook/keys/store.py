"""The file of keys. It is replaced whole, under a lock, so a reader needs none."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import msgspec
from msgspec.structs import replace

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.keys.key import PREFIX, Key, hash_of, new_secret
from tokenbook.model.errors import InputError, SettingsError, suggest
from tokenbook.model.periods import now_ms

KEYS_FILE = "keys.json"
_is_name = re.compile(r"\w[\w.@+-]{0,63}").fullmatch


def read_keys(home: Path) -> list[Key]:
    file = home / KEYS_FILE
    try:
        return msgspec.json.decode(file.read_bytes(), type=list[Key])
    except FileNotFoundError:
        return []
    except OSError as error:
        raise SettingsError(f"{file} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SettingsError(
            f"{file} is damaged, so no key is accepted: {error}. "
            "Restore it, or delete it and create the keys again."
        ) from None


def create_key(home: Path, name: str, **terms: Any) -> tuple[Key, str]:
    """The key, and its secret, which is kept nowhere. `terms` are fields of Key."""
    if not _is_name(name) or name.startswith(PREFIX):
        raise InputError(
            f"A key's name has up to 64 letters, digits and _.@+- and does not begin with {PREFIX}"
            ". Write it like search-service."
        )
    secret = new_secret()
    key = Key(name=name, hash=hash_of(secret), created_ms=now_ms(), **terms)
    with _changing(home) as keys:
        if any(old.name == name and old.state(key.created_ms) == "active" for old in keys):
            raise InputError(
                f"There is already a key named {name}. Choose another name, or revoke that one."
            )
        keys.append(key)
    return key, secret


def revoke_key(home: Path, name_or_secret: str) -> Key:
    """A leaked secret can be revoked by someone who does not know whose it is."""
    hashed = hash_of(name_or_secret)
    with _changing(home) as keys:
        found = [
            i for i, key in enumerate(keys) if name_or_secret == key.name or hashed == key.hash
        ]
        if not found and name_or_secret.startswith(PREFIX):
            raise InputError(f"That key was not issued in {home}.")
        if not found:
            names = sorted({key.name for key in keys})
            fix = suggest(name_or_secret, names) if names else "None has been created."
            raise InputError(f"There is no key of that name. {fix}")
        # Of the keys that have had one name, only the last can be active.
        last = found[-1]
        keys[last] = replace(keys[last], revoked_ms=keys[last].revoked_ms or now_ms())
    return keys[last]


@contextmanager
def _changing(home: Path) -> Iterator[list[Key]]:
    file = (home / KEYS_FILE).resolve()  # Several proxies may link to one.
    draft = file.with_suffix(".new")
    try:
        make_private_folder(home)
        with filelock.FileLock(file.with_suffix(".lock"), timeout=30, mode=OWNER_ONLY_FILE):
            keys = read_keys(home)
            yield keys
            with open(draft, "wb", opener=partial(os.open, mode=OWNER_ONLY_FILE)) as written:
                written.write(msgspec.json.format(msgspec.json.encode(keys)))
                written.flush()
                os.fsync(written.fileno())
            draft.replace(file)
    except OSError as error:
        raise SettingsError(f"{file} cannot be written: {error.strerror or error}.") from None
