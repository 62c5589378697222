from importlib.util import find_spec

import pytest

from benchmarks.nodes import Cluster, NoNamespaces


@pytest.fixture(scope="module")
def cluster():
    """A head with no devices."""
    if not find_spec("ray"):
        pytest.skip("needs Ray")
    try:
        made = Cluster()
    except NoNamespaces as error:
        pytest.skip(str(error))
    with made:
        yield made
