"""Once the old ledger has been killed, a new one is started whatever becomes of the disk."""

import sqlite3
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from cluster.common.errors import SlotbookError
from cluster.config.schema import LedgerConfig
from cluster.deploy import upgrade
from cluster.ledger.projection import Projection
from cluster.ledger.stores import Folder
from tests.support.compaction import fill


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
    assert [file.suffix for file in paths.projection.iterdir()] == [".sqlite"]


async def test_a_ledger_is_not_replaced_by_one_that_would_have_to_replay_the_log(paths, monkeypatch):
    fill(Folder(paths.ledger), None, 3)
    fold = Projection._fold

    def fold_on_a_full_disk(projection, *arguments):
        if projection.is_on_disk:
            raise sqlite3.OperationalError("database or disk is full")
        fold(projection, *arguments)

    monkeypatch.setattr(Projection, "_fold", fold_on_a_full_disk)
    old = SimpleNamespace(build=AsyncMock(return_value="earlier"), retire=AsyncMock())
    with pytest.raises(SlotbookError, match="Nothing was upgraded"):
        await upgrade.replace_ledger(old, LedgerConfig(), SimpleNamespace(paths=paths))
    old.retire.assert_not_called()
