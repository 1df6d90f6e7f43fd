"""These tests put a state directory on a filesystem that really fills up."""

import subprocess
from contextlib import suppress

import pytest

from serve_app.gateway.journal import Journal
from tests.support.builders import gpu, run
from tests.support.fake_provider import FakeProvider
from tests.support.standalone import Standalone
from tests.support.waiting import until


@pytest.fixture
def small_disk(paths):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "slotbook-test", paths.state]).returncode:
        pytest.skip("Mounting a filesystem needs root.")
    yield paths.state
    subprocess.run(["umount", "--lazy", paths.state], check=True)


def fill(folder):
    with suppress(OSError), (folder / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(65536))


@pytest.mark.parametrize("before", [0, 3])
def test_every_request_that_is_served_on_a_full_disk_is_billed_after_a_restart(paths, small_disk, monkeypatch, before):
    monkeypatch.setattr("serve_app.gateway.journal._GROW_BY_BYTES", 4096, raising=False)
    provider = FakeProvider()
    model = {"name": "m", "providers": [{"url": provider.url}], "prices": {"output_mtok": "1"}}
    server = Standalone(paths, [gpu("gpu-a")], models=[model])
    try:
        with server:
            tenant = server.tenant()
            answers = [tenant.chat("m") for _ in range(before)]
            fill(small_disk)
            while len(answers) < 100 and (not answers or answers[-1].is_success):
                answers.append(tenant.chat("m"))
            assert answers[-1].json()["error"]["code"] == "usage_unrecorded"
            until(lambda: "Usage cannot be recorded" in server.api.get("/api/v1/faults").text)
        (small_disk / "filler").unlink()
        with server:
            assert tenant.usage()["requests"] == len(answers) - 1 >= before
            assert server.api.get("/api/v1/faults").json()["data"] == []
    finally:
        provider.close()


def test_on_a_full_disk_bookings_outlast_spot_requests_and_all_that_was_admitted_is_on_disk(paths, small_disk):
    journal, admitted = Journal(paths.journals), {False: 0, True: 0}
    assert journal.reserve(1, booked=False)
    fill(small_disk)
    for booked in admitted:
        while journal.reserve(20, booked=booked):
            admitted[booked] += 20
            for _ in range(20):
                journal.append(dict(run()))
    assert (admitted[True] > 2000, journal.is_on_disk, journal.is_writable) == (True, True, False)

    (small_disk / "filler").unlink()
    assert (journal.reserve(20, booked=False), journal.is_writable) == (True, True)
    journal.close()
    assert Journal(paths.journals).unshipped == sum(admitted.values())
