"""A pytest plugin that decides which tests are slow, and which must share a process when they run in parallel.

`make test` runs pytest-xdist with `--dist loadgroup`, which gives all the tests of a group to one worker, in order.
`make test-fast` leaves out the slow ones.
"""

import gc

import pytest

_GROUPS = {
    "ray": (
        # Those that mostly wait come first. Those that need both cores come last, when the other groups have ended.
        "tests/system/shared_cluster/",
        "tests/docs/test_examples.py",
        "tests/system/",
        "tests/system/nodes/",
        "tests/system/test_two_on_one_machine.py",
    ),
    "console": ("tests/console/",),
    "real-engines": ("tests/system/real_engines/", "tests/cluster/models/test_conversion.py"),
    "without-ray": (),  # A mark puts tests into it.
    "simulation": ("tests/simulation/",),
    "bucket": ("tests/cluster/ledger/test_bucket.py", "tests/cluster/ledger/test_damage.py"),
}
"""The groups start in this order, the longest first. The longest path that matches a test gives its group and place.

Two cores hold one Ray cluster at a time, so all the tests that start one are in one group. Each other group shares a
server or a download.
"""
_SLOW_FIXTURES = {"nodes", "endpoint"}
"""A test that uses one of these starts servers."""
_SLOW_SUPPORT = {"tests.support.standalone", "tests.support.terminal", "tests.support.promtool"}
"""A test whose module imports a class or function from one of these starts servers, or downloads a program."""
_SLOW_FILES = {
    "test_bodies.py",
    "test_drain_command.py",
    "test_flood.py",
    "test_full_disk.py",
    "test_large_answers.py",
    "test_lending.py",
    "test_sigkill.py",
    "test_state_machine.py",
}
"""These take several seconds each."""


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make test-fast` leaves it out. Tests that start servers get it unasked")
    config.addinivalue_line("markers", "without_ray: a test of tests/system/shared_cluster whose server has no Ray")


@pytest.hookimpl(tryfirst=True)  # xdist and `-m` read the marks in their own implementations of this hook.
def pytest_collection_modifyitems(items):
    places = {item: _place_of(item) for item in items}
    for item, (group, _) in places.items():
        if group:
            item.add_marker(pytest.mark.xdist_group(group))
        if group or _is_slow(item):
            item.add_marker(pytest.mark.slow)

    def order(item):
        """The quick tests come last, where they fill whichever worker is free."""
        group, position = places[item]
        return [*_GROUPS, None].index(group), position, not item.get_closest_marker("slow")

    items.sort(key=order)


def pytest_collection_finish():
    """Servers run inside this process, and a garbage collection over all that the tests import would stall them."""
    gc.collect()
    gc.freeze()


def _place_of(item):
    """Returns the test's group, if it has one, and its position there."""
    if item.get_closest_marker("without_ray"):
        return "without-ray", 0
    places = {path: (group, paths.index(path)) for group, paths in _GROUPS.items() for path in paths}
    return places.get(max(filter(item.nodeid.startswith, places), key=len, default=None), (None, 0))


def _is_slow(item):
    imported = {getattr(value, "__module__", None) for value in vars(item.module).values() if callable(value)}
    return item.path.name in _SLOW_FILES or _SLOW_FIXTURES.intersection(item.fixturenames) or _SLOW_SUPPORT & imported
