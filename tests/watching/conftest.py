import pytest

import gpusched as gs
from support import Service, floats, saxpy_over, spinner

HOSTILE = "<img src=x onerror=document.title=1>[red]\x1b[2J"


@pytest.fixture(scope="module")
def eventful(device):
    """A daemon with a finished job, a failed one and a running one, named to do harm."""
    with Service(devices=[device]) as service:
        client = gs.connect(service.address)
        saxpy = saxpy_over(client, 1).options(name=HOSTILE)
        assert isinstance(saxpy.submit(1, None, floats(1), 1).exception(), gs.KernelFault)
        saxpy(1, floats(1), floats(1), 1)
        spinner(client).options(name=HOSTILE).submit(100_000_000_000, gs.out(1))
        yield service
        client.close(cancel=True)
