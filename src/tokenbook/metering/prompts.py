"""What one home folder keeps of prompts: their marks, and their bodies if it is asked to."""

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
    def __init__(self, home: Path) -> None:
        self._home = home
        self._marker: PrefixHasher | None = None
        self._tidied_at = float("-inf")

    def prefixes(self, asked: RequestWithPrompt, settings: BodySettings) -> bytes | None:
        if not settings.prefix_hashes:
            return None
        prompt = asked.whole_prompt()
        if self._marker is None and len(prompt) >= MIN_PROMPT_BYTES:
            with suppress(OSError):  # The journal tells of a folder that cannot be written.
                self._marker = PrefixHasher(self._secret())
        return self._marker.hash_prompt(prompt) if self._marker else None

    def tidy(self, settings: BodySettings) -> None:
        """Call it often. Now and then it has the expired bodies deleted, in another thread."""
        now = monotonic()
        if now - self._tidied_at >= min(TIDY_SECONDS, settings.keep_ms / 10_000):
            self._tidied_at = now
            if os.access(self._home / BODIES_FOLDER, os.F_OK):
                background_queue.add(BodyStore(self._home, settings).delete_expired)

    def _secret(self) -> bytes:
        """Processes that race may each append one. All then take the first."""
        make_private_folder(self._home)
        handle = os.open(self._home / SECRET_FILE, _READ_OR_ADD, OWNER_ONLY_FILE)
        with os.fdopen(handle, "a+b") as file:
            if os.fstat(handle).st_size < SECRET_BYTES:
                file.write(os.urandom(SECRET_BYTES))
            file.seek(0)
            return file.read(SECRET_BYTES)


prompt_storage = lru_cache(maxsize=None)(PromptStorage)
