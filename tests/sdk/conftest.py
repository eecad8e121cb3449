import pytest

import tokenbook


@pytest.fixture
def tracked(product, provider):
    """This process is tracked, and takes `provider` for every provider that it is asked to be."""
    product.point_at(provider.url)
    with tokenbook.track():
        yield product
