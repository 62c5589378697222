import pytest

import gpusched as gs


@pytest.fixture(scope="session")
def trio(device):
    with gs.local([device] * 3, spare_context=False) as client:
        yield client
