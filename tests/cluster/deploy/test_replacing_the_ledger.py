"""Once the old ledger has been killed, a new one is started whatever becomes of the disk."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from cluster.config.schema import LedgerConfig
from cluster.deploy import upgrade


@pytest.mark.parametrize("failure", [None, OSError(28, "No space left on device")])
async def test_a_missing_projection_or_a_full_disk_leaves_a_ledger(paths, monkeypatch, failure):
    checkpoint, head = Mock(save=Mock(side_effect=failure)), SimpleNamespace(paths=paths)
    old = SimpleNamespace(build=AsyncMock(return_value="earlier"), retire=AsyncMock(return_value=checkpoint))
    monkeypatch.setattr(upgrade.actors, "kill", AsyncMock())
    monkeypatch.setattr(upgrade.node_actors, "start_ledger", start := Mock())
    paths.projection.parent.mkdir(parents=True, exist_ok=True)
    with pytest.raises(OSError, match="No space") if failure else nullcontext():
        await upgrade.replace_ledger(old, LedgerConfig(), head)
    start.assert_called_once_with(checkpoint.config, checkpoint.boot, head)
    assert paths.projection.exists() == (not failure)
