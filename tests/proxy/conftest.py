import pytest

from tests.support.product import Product
from tests.support.provider import Provider


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    home = tmp_path_factory.mktemp("proxy") / "home"
    home.mkdir()
    settings = "[proxy]\nmax_request_mb = 8"
    with Provider() as upstream, Product(home).serving(upstream.url, settings=settings) as server:
        yield server, upstream


@pytest.fixture
def server(shared_server):
    return shared_server[0]


@pytest.fixture
def upstream(shared_server):
    """The provider behind `server`."""
    shared_server[1].visits.clear()
    return shared_server[1]
