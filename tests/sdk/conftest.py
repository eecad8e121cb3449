import pytest

import tokenbook


@pytest.fixture
def tracked(product, provider):
    """Track this process, with `provider` standing in for every provider."""
    product.point_at(provider.url)
    with tokenbook.track():
        yield product
