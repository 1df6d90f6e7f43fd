"""A pytest plugin that decides which tests are slow, and which must share a process when they run in parallel.

`make test` runs pytest-xdist with `--dist loadgroup`, which gives all the tests of a group to one worker, in order.
`make test-fast` leaves out the slow ones.
"""

import gc

import pytest

_GROUPS = {
    "ray": ("tests/system/", "tests/docs/test_examples.py"),
    "console": ("tests/console/",),
    "real-engines": ("tests/system/real_engines/", "tests/cluster/models/test_conversion.py"),
    "without-ray": (),
    "simulation": ("tests/simulation/",),
    "bucket": (),
}
"""The groups start in this order, the longest first, and the longest matching path decides a test's group.

Two cores hold one Ray cluster at a time, so all the tests that start one are in one group. Each other group shares a
server or a download.
"""
_SLOW_FIXTURES = {"nodes"}
_SLOW_SUPPORT = {"tests.support.standalone", "tests.support.terminal"}
"""These start servers. A test is slow if it uses such a fixture, or its module imports a class from such a module."""


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make test-fast` leaves it out. Tests that start servers get it unasked")
    config.addinivalue_line("markers", "without_ray: a test of tests/system/shared_cluster whose server has no Ray")


@pytest.hookimpl(tryfirst=True)  # xdist and `-m` read the marks in their own implementations of this hook.
def pytest_collection_modifyitems(items):
    groups = {item: _group_of(item) for item in items}
    for item, group in groups.items():
        if group:
            item.add_marker(pytest.mark.xdist_group(group))
        if group or _starts_a_server(item):
            item.add_marker(pytest.mark.slow)
    # The quick tests come last, where they fill whichever worker is free.
    items.sort(key=lambda item: ([*_GROUPS, None].index(groups[item]), not item.get_closest_marker("slow")))


def pytest_collection_finish():
    """Servers run inside this process, and a garbage collection over all that the tests import would stall them."""
    gc.collect()
    gc.freeze()


def _group_of(item):
    if item.get_closest_marker("without_ray"):
        return "without-ray"
    if "endpoint" in item.fixturenames:
        return "bucket"
    matches = [(len(path), group) for group, paths in _GROUPS.items() for path in paths if item.nodeid.startswith(path)]
    return max(matches)[1] if matches else None


def _starts_a_server(item):
    imported = {value.__module__ for value in vars(item.module).values() if isinstance(value, type)}
    return bool(_SLOW_FIXTURES.intersection(item.fixturenames) or _SLOW_SUPPORT & imported)
