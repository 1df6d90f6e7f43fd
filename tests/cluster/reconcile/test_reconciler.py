import logging

import pytest

from cluster.common.errors import Unavailable
from cluster.config.schema import CacheConfig, Config
from cluster.control.plane.actor import Ledger
from cluster.models.actor import ModelCache
from cluster.protocol.callers import BootInfo
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler
from cluster.runtime.owner import RuntimeOwner
from tests.support.builders import gpu, model
from tests.support.waiting import eventually


async def test_a_failed_step_is_logged_and_retried_with_backoff(paths, caplog):
    class Unlucky(RuntimeOwner):
        attempts = 0

        async def start(self, spec):
            self.attempts += 1
            raise OSError(28, "No space left on device")

    cache = ModelCache([gpu("a")], paths, CacheConfig())
    owner = Unlucky(gpu("a"), paths, cache)
    reconciler = Reconciler(
        Ledger(Config(models=[model()]), paths, BootInfo("boot")), ActorClients({gpu("a"): owner}, {"node": cache})
    )

    async def tried_twice():
        await reconciler.step()
        return owner.attempts == 2

    await eventually(tried_twice)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert [warning.partition(". Free")[0] for warning in warnings] == [
        "Could not start m@a; trying again in 0.5 s. The disk is full",
        "Could not start m@a; trying again in 1 s. The disk is full",
    ]


def test_a_step_for_a_node_that_has_just_left_fails_with_a_reason():
    with pytest.raises(Unavailable, match="has left the cluster"):
        ActorClients().owners[gpu("a")]
