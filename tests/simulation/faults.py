"""Each fault does its harm, waits, and undoes whatever would not come right by itself."""

import shutil
from contextlib import suppress
from datetime import timedelta

from cluster.common.errors import NotFound
from cluster.protocol.heartbeat import LEASE_S
from tests.simulation import hosts
from tests.simulation.deployment import HEAD
from tests.simulation.loop import pause


async def ledger_restart(d, node, duration_s):
    if not d.ledger_process.is_dead:
        d.ledger_process.kill()
        await pause(duration_s)
        d.start_ledger()


async def gateway_crash(d, node, duration_s):
    d.kill_gateway(entry := d.rng.choice(node.entries))
    await pause(duration_s)
    d.start_gateway(entry)


async def engine_crash(d, node, duration_s):
    for owner in node.owners.values():
        for engine in owner.engines.values():
            node.actors.spawn(owner.restart(engine.spec.id, engine.generation))


async def provider_outage(d, node, duration_s):
    url = d.rng.choice(d.config.models[0].providers).url
    d.replicas.outages[url] += 1
    await pause(duration_s)
    d.replicas.outages[url] -= 1


async def driver_crash(d, node, duration_s):
    for driver in d.live_drivers:
        driver.kill()
    await pause(duration_s)
    d.start_driver()


async def takeover(d, node, duration_s):
    """The old driver is paused meanwhile, and then carries on as if it were the only one."""
    old = d.live_drivers
    d.start_driver()
    await _pause_all(old, duration_s)


async def gateway_pause(d, node, duration_s):
    await _pause_all([d.rng.choice(node.entries).process], duration_s)


async def ledger_pause(d, node, duration_s):
    await _pause_all([d.ledger_process], duration_s)


async def node_death(d, node, duration_s, *, with_disk=False):
    if node.is_up:
        d.network.cut(node.name, others := _others(d, node))
        d.kill_node(node)
        if with_disk:
            d.audit.note_lost(node)
            shutil.rmtree(node.paths.journals, ignore_errors=True)
        await pause(noticed_s := min(duration_s, d.rng.uniform(1, 10)))
        node.is_listed = False
        await pause(duration_s - noticed_s)
        d.network.mend(node.name, others)
        d.start_node(node)


async def disk_loss(d, node, duration_s):
    await node_death(d, node, duration_s, with_disk=True)


async def partition(d, node, duration_s):
    """Cuts the node off from all the others, or from one of them."""
    d.network.cut(node.name, others := _others(d, node)[: d.rng.choice([1, 2, 2])])
    await pause(duration_s)
    d.network.mend(node.name, others)


async def long_partition(d, node, duration_s):
    """This partition lasts longer than a lease. Ray gives the node up, though all on it runs on."""
    d.network.cut(node.name, others := _others(d, node))
    await pause(30)
    node.is_listed = False
    await pause(LEASE_S - 30 + duration_s)
    d.network.mend(node.name, others)
    node.is_listed = node.is_up


async def host_cut(d, node, duration_s):
    """The longest cut outlasts the wait for a host."""
    d.hosts[0].cut()
    await _while_raised(d.hosts[0], "is_cut_off", 2 * duration_s)


async def host_restart(d, node, duration_s):
    d.hosts[0].restart()
    await _while_raised(d.hosts[0], "is_cut_off", duration_s)


async def maintenance(d, node, duration_s):
    with suppress(NotFound):  # It may be over before the answer is made.
        await d.change("maintenance.schedule", (_with_devices(node),), None, timedelta(seconds=duration_s), None)
    await pause(duration_s)


async def drain(d, node, duration_s):
    await d.change("nodes.drain", _with_devices(node))
    await pause(duration_s)
    await d.change("nodes.undo_drain", _with_devices(node))


async def opt_out(d, node, duration_s):
    await d.change("tenants.change", "acme", untrusted_hosts=False)
    await pause(duration_s)
    await d.change("tenants.change", "acme", untrusted_hosts=True)


async def quarantine(d, node, duration_s):
    if node.owners:
        await _while_raised(d.rng.choice(list(node.owners.values())), "is_quarantined", duration_s)


async def full_log_disk(d, node, duration_s):
    await _while_raised(d.store, "is_full", duration_s)


async def flaky_bucket(d, node, duration_s):
    await _while_raised(d.store, "is_flaky", duration_s)


async def full_journal_disk(d, node, duration_s):
    await _while_raised(node, "is_disk_full", duration_s)


WEIGHTS = {
    **dict.fromkeys([ledger_restart, gateway_crash], 4),
    **dict.fromkeys([driver_crash, takeover, node_death, partition, flaky_bucket], 2),
    **dict.fromkeys([engine_crash, gateway_pause, ledger_pause, disk_loss, long_partition], 1),
    **dict.fromkeys([full_log_disk, full_journal_disk, maintenance, drain, quarantine], 1),
}
_OF_WORKERS = (node_death, disk_loss, long_partition)
"""These faults strike only worker nodes, since Ray does not outlive its head."""


def draw(d, within_s):
    """Draws a seed's faults. Each is a time, a fault, a node and a duration."""
    drawn, rng, weights = [], d.rng, WEIGHTS | {provider_outage: 3 * d.setup.has_providers}
    weights |= dict.fromkeys([host_cut, host_restart], 4 * d.setup.has_host)
    weights[opt_out] = 4 * d.setup.has_untrusted_host
    for fault in rng.choices(list(weights), list(weights.values()), k=rng.randint(3, 8)):
        node = rng.choice([name for name in d.nodes if name != HEAD or fault not in _OF_WORKERS])
        drawn.append((round(rng.uniform(0, within_s), 2), fault, node, rng.choice([0.1, 0.5, 2, 5, 12, 20])))
    return sorted(drawn, key=lambda fault: fault[0])


def _with_devices(node):
    """Returns the node's name, or that of the host which has taken its place."""
    return node.name if node.devices else hosts.NAME


def _others(d, node):
    return d.rng.sample([name for name in d.nodes if name != node.name], len(d.nodes) - 1)


async def _pause_all(processes, duration_s):
    for process in processes:
        process.is_paused = True
    await pause(duration_s)
    for process in processes:
        process.resume()


async def _while_raised(thing, count, duration_s):
    setattr(thing, count, getattr(thing, count) + 1)
    await pause(duration_s)
    setattr(thing, count, getattr(thing, count) - 1)
