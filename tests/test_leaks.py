"""The suite's own check for keys can fail."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.system

TESTS = Path(__file__).parent
LEAKING = """
import json
from tests.support import responses

def test_puts_keys_where_they_do_not_belong(product, tmp_path):
    tags = {"user": "sk-planted"}
    product.add(responses.exchange(responses.CHAT_URL, responses.chat(), tags=tags))
    product.run("export", "--output", tmp_path / "out.jsonl")
    product.run("calls", "--format", "jsonl")
    (tmp_path / "serve.log").write_text("tbk_" + "0" * 48)
"""


def test_a_key_in_the_ledger_an_export_output_or_a_log_fails_the_suite(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_leaking.py").write_text(LEAKING)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tmp_path, "--basetemp", tmp_path / "inner"],
        cwd=TESTS.parent,
        capture_output=True,
        text=True,
        check=False,
    )
    shutil.rmtree(tmp_path / "inner")
    assert "1 passed, 1 error" in done.stdout
    for leak in (
        "ledger.db holds the key sk-planted",
        "out.jsonl holds the key sk-planted",
        "(call) holds the key sk-planted",
        "serve.log holds the key tbk_000",
    ):
        assert leak in done.stdout
