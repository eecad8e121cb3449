import shutil
from datetime import UTC, datetime

import pytest
from playwright.sync_api import sync_playwright

from tests.support import known_ledger
from tests.support.product import Product
from tokenbook.operations.demo.home import fill_home

# Without these, Chromium calls its maker's hosts.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """For one module: while Playwright runs, its event loop would stop other tests' own."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if not program:
        pytest.skip("No Chromium is on the PATH.")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=QUIET) as running,
    ):
        yield running


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The dashboard of the demo's 90 days."""
    home = tmp_path_factory.mktemp("demo") / "home"
    fill_home(home, datetime.now(UTC))
    with Product(home).dashboard() as server:
        yield server


@pytest.fixture(scope="session")
def known(tmp_path_factory):
    """The dashboard of `tests.support.known_ledger`."""
    home = tmp_path_factory.mktemp("known") / "home"
    known_ledger.fill(home)
    with Product(home).dashboard() as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens pages, and fails the test if one logs an error, opens a dialog or asks another host."""
    faults, contexts = [], []

    def open_page(url, **options):
        contexts.append(browser.new_context(**options))
        page, origin = contexts[-1].new_page(), "/".join(url.split("/")[:3])
        page.set_default_timeout(20_000)
        # Chromium reports what the content security policy refuses on the console.
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith((origin, "data:")) or faults.append(r.url))
        assert page.goto(url).ok
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
