import pytest

import gpusched as gs


@pytest.fixture
def alone(device):
    """A daemon of the test's own, whose one worker has one context."""
    with gs.local([device], spare_context=False, frozen_time=2) as client:
        yield client
