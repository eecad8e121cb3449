"""Where the agents keep their logs."""

import os
from pathlib import Path

from tokenbook.model.errors import InputError


def _homes(variable: str, *defaults: Path) -> list[Path]:
    named = [part.strip() for part in os.environ.get(variable, "").split(",")]
    return [Path(part).expanduser() for part in named if part] or list(defaults)


def log_folders() -> list[Path]:
    """Those that there are. Raises InputError, with the places looked in, if there is none."""
    home = Path.home()
    (config,) = _homes("XDG_CONFIG_HOME", home / ".config")[:1]
    claude = _homes("CLAUDE_CONFIG_DIR", home / ".claude", config / "claude")
    codex = _homes("CODEX_HOME", home / ".codex")
    gemini = [parent / ".gemini" / "tmp" for parent in _homes("GEMINI_CLI_HOME", home)]
    places = [folder / "projects" for folder in claude]
    places += [folder / name for folder in codex for name in ("sessions", "archived_sessions")]
    chats = [folder for projects in gemini for folder in sorted(projects.glob("*/chats"))]
    found = [folder for folder in places + chats if folder.is_dir()]
    if not found:
        looked = ", ".join(map(str, places + gemini))
        raise InputError(
            f"There are no agent logs in {looked}. Name their folder, or set "
            "CLAUDE_CONFIG_DIR, CODEX_HOME or GEMINI_CLI_HOME."
        )
    return found
