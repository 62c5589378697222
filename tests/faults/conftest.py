import pytest

import gpusched as gs
from support import Service


@pytest.fixture
def alone(device):
    """A daemon of the test's own, whose one worker has one context."""
    with gs.local([device], spare_context=False, frozen_time=2) as client:
        yield client


@pytest.fixture
def service(device):
    with Service(devices=[device], spare_context=False) as service:
        yield service
