"""The built package works away from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import responses

pytestmark = pytest.mark.system


def test_a_wheel_serves_from_outside_the_checkout(product, provider, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    installed = tmp_path / "installed"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
    assert (installed / "tokenbook/py.typed").exists()
    product.environment["PYTHONPATH"] = str(installed)
    where = [sys.executable, "-c", "import tokenbook; print(tokenbook.__file__)"]
    assert str(installed) in subprocess.check_output(where, env=product.environment, text=True)
    provider.answer = lambda visit: visit.respond(responses.chat(model="solar-mini4"))
    with product.serving(provider.url, cwd=tmp_path) as server:
        # 1,000 tokens at $0.10 and 100 at $0.40 a million.
        assert (
            server.row(server.request("/upstage/v1/chat/completions", {}))["cost_usd"] == "0.00014"
        )
