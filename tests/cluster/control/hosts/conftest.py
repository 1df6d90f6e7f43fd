import pytest

from tests.support.host_world import HostWorld


@pytest.fixture
def world(paths):
    """Returns a function that opens a ledger with hosts on a fake clock."""
    return lambda *arguments, **keywords: HostWorld(paths, *arguments, **keywords).open()
