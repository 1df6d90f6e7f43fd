"""A background run's damaged file is never passed off as its result, or as a run that cost nothing."""

import pytest

from cluster.common.errors import Refusal
from cluster.ledger.stores import Folder
from cluster.protocol.callers import Caller
from serve_app.api.responses.background import BackgroundRuns
from serve_app.api.responses.retention import Retention
from serve_app.api.responses.store import RunKey, RunStore, new_response_id
from tests.support.builders import NOW
from tests.support.nodes import gateways


@pytest.mark.parametrize("harm", [lambda it: it[:-5], lambda it: b"", lambda it: it.replace(b"yes", b"no!")])
async def test_a_damaged_result_is_named_as_such_and_can_be_deleted(world, paths, harm):
    store = RunStore(Folder(paths.background_runs))
    key = RunKey.of(new_response_id(int(NOW.timestamp()), Caller("key", "acme"), "gateway_0123abcd"), "acme")
    store.accept(key, b"{}", {"status": "queued"})
    store.publish(key, b'{"status":"completed","output":"yes"}')
    (file := paths.background_runs / key.file("result")).write_bytes(damaged := harm(file.read_bytes()))
    async with gateways(await world(), 1) as (gateway,):
        background = BackgroundRuns(gateway, Retention(gateway, store))
        with pytest.raises(Refusal, match="was damaged"):
            await background.read(key)
        assert file.read_bytes() == damaged
        await background.delete(key)
    assert list(paths.background_runs.iterdir()) == []
