"""Finds the home folder, which holds a user's settings, ledger and journal."""

import os
from pathlib import Path

import platformdirs

HOME_VARIABLE = "TOKENBOOK_HOME"
DEFAULT_PORT = 4100
DEFAULT_PROXY_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
OWNER_ONLY_FOLDER = 0o700
OWNER_ONLY_FILE = 0o600


def default_home() -> Path:
    if chosen := os.environ.get(HOME_VARIABLE):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_data_path("tokenbook", appauthor=False)


def make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=OWNER_ONLY_FOLDER, parents=True, exist_ok=True)
