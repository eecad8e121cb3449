"""A key that tokenbook issued, as it is stored: everything but the secret."""

import hashlib
import secrets
from fnmatch import fnmatchcase
from typing import Literal

import msgspec

PREFIX = "tbk_"
# A "calls" key may also send rows and spans, which is all that a "ledger" key may do.
Use = Literal["calls", "ledger", "dashboard"]
Grant = Literal["files", "stored", "batches"]
State = Literal["active", "expired", "revoked"]


def new_secret() -> str:
    return PREFIX + secrets.token_hex(24)


def hash_of(secret: str) -> str:
    """A fast hash is enough: 192 random bits cannot be guessed."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


# An unknown field may be a restriction that this version would pass over.
class Key(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    hash: str
    use: Use = "calls"
    created_ms: int
    expires_ms: int | None = None
    revoked_ms: int | None = None
    tags: dict[str, str] = {}
    # Accounts, by the name that starts a path, and patterns of model names. Empty is all.
    providers: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    grants: tuple[Grant, ...] = ()

    def state(self, time_ms: int) -> State:
        if self.revoked_ms is not None:
            return "revoked"
        return "expired" if self.expires_ms is not None and time_ms >= self.expires_ms else "active"

    def allows_account(self, path_name: str) -> bool:
        return not self.providers or path_name in self.providers

    def allows_model(self, model: str) -> bool:
        name = model.removeprefix("models/")
        return not self.models or any(fnmatchcase(name, pattern) for pattern in self.models)
