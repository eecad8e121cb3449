import os
import shutil

import pytest

from tests.support.product import CASES, Product
from tests.support.provider import Provider


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test may meet the user's own ledger, keys, base URLs or outbound proxy."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().endswith("_PROXY") or name.startswith(
                ("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_")
            ):
                patch.delenv(name)
        patch.setenv("TOKENBOOK_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder with the invented price card of the cases."""
    folder = tmp_path / "home"
    folder.mkdir()
    shutil.copy(CASES / "tokenbook.toml", folder)
    monkeypatch.setenv("TOKENBOOK_HOME", str(folder))
    return folder


@pytest.fixture
def product(home):
    return Product(home)


@pytest.fixture
def provider():
    with Provider() as running:
        yield running
