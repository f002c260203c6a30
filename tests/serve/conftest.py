import pytest

from tests.support.serving import serving


@pytest.fixture(scope="module")
def served(bundle):
    with serving(bundle) as running:
        yield running
