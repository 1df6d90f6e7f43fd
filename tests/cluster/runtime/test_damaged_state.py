"""The small files of a state directory, when they are damaged."""

import pytest

from cluster.common.errors import Conflict, SlotbookError
from cluster.deploy import state_dir
from cluster.ledger import location
from cluster.runtime.local_device import LocalDevice
from cluster.runtime.owner import RuntimeOwner
from tests.support.builders import gpu, model, spec

pytestmark = pytest.mark.parametrize("content", [b"", b"\0\0\0", b'{"cau', b"\xff"])


def test_a_damaged_generation_keeps_no_engine_from_starting(paths, content):
    paths.devices.mkdir()
    (paths.devices / "a.generation").write_bytes(content)
    local = LocalDevice(gpu("a"), paths)
    assert [local.next_generation(4), local.next_generation(0)] == [5, 6]


async def test_a_damaged_quarantine_stands_until_it_is_cleared(paths, content):
    paths.devices.mkdir()
    (paths.devices / "a.quarantine.json").write_bytes(content)
    owner = RuntimeOwner(device := gpu("a"), paths, None)
    status = await owner.report()
    assert (status.state, "a.quarantine.json is damaged" in status.cause) == ("restart_required", True)
    with pytest.raises(Conflict, match="quarantined"):
        await owner.start(spec(model(), device))
    await owner.clear_quarantine()
    assert (await owner.report()).state == "ready"
    await owner.close()


def test_a_damaged_note_of_the_bucket_is_named(paths, content):
    paths.bucket.write_bytes(content)
    with pytest.raises(SlotbookError, match=r"bucket\.json.* is damaged"):
        location.remembered(paths)


def test_a_damaged_node_name_does_not_rename_the_devices(paths, content):
    (paths.state / "node").write_bytes(content)
    with pytest.raises(SlotbookError, match=r"node.* is damaged"):
        state_dir.node_name(paths)
    (paths.state / "node").write_text("edited\n")
    assert state_dir.node_name(paths) == "edited"
