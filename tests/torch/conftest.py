import gc

import pytest

from tests.cli.conftest import cli  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True)
def quick_collections():
    """Hide PyTorch's many objects from gc.collect(), which some folds call."""
    gc.freeze()
