"""The manual's examples run against one real cluster, which the operator's guide starts."""

import pytest

from tests.docs.reader import Reader
from tests.support.locations import ROOT


@pytest.fixture(scope="module")
def operator(server):
    """A reader who has followed the operator's guide."""
    reader = Reader(server)
    assert reader.follow(ROOT / "docs/operators.md")
    yield reader
    assert (server.stop(), server.processes(), "Traceback" in server.output) == (0, set(), False)


def test_a_tenant_follows_the_guide_and_then_the_task_pages(server, operator):
    tenant = Reader(server, seen=operator.seen)  # The operator has sent them a key.
    assert tenant.follow(ROOT / "docs/tenants.md")
    assert tenant.follow(ROOT / "docs/bookings.md")
    assert tenant.follow(ROOT / "docs/requests.md")
    # The clients' own tests run the examples above this heading, against real models.
    assert tenant.follow(ROOT / "docs/clients.md", from_heading="## Run a request in the background")
    assert tenant.follow(ROOT / "docs/waitlist.md")
    assert tenant.follow(ROOT / "docs/batches.md")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/litellm.md",
        "docs/security.md",
        "docs/monitoring.md",
        "docs/backups.md",
        "docs/changes.md",
        "docs/courses.md",
        "docs/hosts.md",
    ],
)
def test_an_operator_follows(page, server, operator):
    assert Reader(server).follow(ROOT / page)
