"""Tells a long-running process when to load its settings again."""

import os
from contextlib import suppress
from pathlib import Path

from tokenbook.config.loading import SETTINGS_FILE

# The path, modification time and size of each file that exists.
FileVersions = list[tuple[str, int, int]]


class SettingsWatcher:
    """Watches a home folder's settings file, and any other files that are loaded with it."""

    def __init__(self, home: Path, *other_files: str) -> None:
        self._files = [str(home / name) for name in (SETTINGS_FILE, *other_files)]
        self.loaded: FileVersions | None = None
        self._last_seen: FileVersions | None = None

    def find_change(self, has_budgets: bool) -> FileVersions | None:
        """The files' versions if they need loading. Assign them to `loaded` once that succeeds."""
        versions = self._read_versions()
        is_new, self._last_seen = versions != self._last_seen, versions
        if versions == self.loaded:
            return None
        # Editors briefly empty or move a file while saving, which would lift every budget. So a
        # missing or empty file is believed only when it is seen twice.
        has_text = any(file == self._files[0] and size for file, _, size in versions)
        return None if has_budgets and is_new and not has_text else versions

    def _read_versions(self) -> FileVersions:
        versions = []
        for file in self._files:
            if os.access(file, os.F_OK):  # Far cheaper than a failing stat.
                with suppress(OSError):
                    stat = os.stat(file)  # noqa: PTH116
                    versions.append((file, stat.st_mtime_ns, stat.st_size))
        return versions
