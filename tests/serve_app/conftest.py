from functools import partial

import pytest

from tests.support.nodes import running_nodes


@pytest.fixture
def nodes(paths):
    """Use it as `async with nodes(*models, **config) as n`."""
    return partial(running_nodes, paths)
