"""Computes prefix hashes of prompts, and schedules the deletion of expired transcripts."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.sections import BodySettings
from tokenbook.ledger.bodies import BODIES_FOLDER, BodyStore
from tokenbook.metering.background import background_queue
from tokenbook.model.prefixes import MIN_PROMPT_BYTES, SECRET_BYTES, PrefixHasher
from tokenbook.wire.request import RequestWithPrompt

SECRET_FILE = "prefixes.key"
TIDY_SECONDS = 60
_READ_OR_ADD = os.O_RDWR | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)


class PromptStorage:
    """One home folder's secret for prefix hashes, and its transcript clean-up."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._hasher: PrefixHasher | None = None
        self._tidied_at = float("-inf")

    def prefixes(self, request: RequestWithPrompt, settings: BodySettings) -> bytes | None:
        if not settings.prefix_hashes:
            return None
        prompt = request.whole_prompt()
        if self._hasher is None and len(prompt) >= MIN_PROMPT_BYTES:
            with suppress(OSError):  # The journal already reports an unwritable folder.
                self._hasher = PrefixHasher(self._secret())
        return self._hasher.hash_prompt(prompt) if self._hasher else None

    def tidy(self, settings: BodySettings) -> None:
        """Occasionally delete expired transcripts in the background. It is cheap to call often."""
        now = monotonic()
        if now - self._tidied_at >= min(TIDY_SECONDS, settings.keep_ms / 10_000):
            self._tidied_at = now
            if os.access(self._home / BODIES_FOLDER, os.F_OK):
                background_queue.add(BodyStore(self._home, settings).delete_expired)

    def _secret(self) -> bytes:
        """Read or create the secret. Racing processes may each append one; all use the first."""
        make_private_folder(self._home)
        handle = os.open(self._home / SECRET_FILE, _READ_OR_ADD, OWNER_ONLY_FILE)
        with os.fdopen(handle, "a+b") as file:
            if os.fstat(handle).st_size < SECRET_BYTES:
                file.write(os.urandom(SECRET_BYTES))
            file.seek(0)
            return file.read(SECRET_BYTES)


prompt_storage = lru_cache(maxsize=None)(PromptStorage)
