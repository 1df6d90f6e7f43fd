"""The ModelCache class, on a real disk and a hub on loopback, without Ray."""

import asyncio
import os
import shutil
import threading
from dataclasses import replace

import pytest

from cluster.common.errors import SlotbookError
from cluster.common.units import MIB
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.actor import FetchCancelled, ModelCache
from cluster.models.cache_disk import CacheDisk
from cluster.protocol.actual_state import ActualState
from cluster.protocol.hosts import HostTerms
from cluster.protocol.models import CacheStatus, cache_key
from cluster.reconcile.housekeeping import housekeeping_steps
from tests.support.builders import actual_state, booking, engine, gpu, target_state
from tests.support.waiting import eventually

GPU = gpu("GPU-0", kind="gpu")


def publish(hub, name):
    hub.publish(f"acme/{name}", {"config.json": b"{}", "model.safetensors": name.encode() * MIB})
    return ModelConfig(name=name, source=f"acme/{name}", min_replicas=0)


def on_disk(paths):
    return sorted(path.parent.name[6] for path in paths.models.glob("*/model.safetensors"))


async def test_concurrent_requests_share_one_download(hub, paths):
    cache, a = ModelCache([GPU], paths, CacheConfig()), publish(hub, "a")
    other_installation = ModelCache([GPU], paths, CacheConfig())
    weights = await asyncio.gather(*(one.fetch(a) for one in [cache] * 5 + [other_installation]))
    assert (len(set(weights)), hub.downloads.count(("model.safetensors", 0))) == (1, 1)


async def test_a_download_shows_progress_stops_when_cancelled_and_resumes(hub, paths):
    cache, a = ModelCache([GPU], paths, CacheConfig()), publish(hub, "a")
    hub.pause_after, hub.go_on = MIB // 2, threading.Event()
    fetching = asyncio.create_task(cache.fetch(a))

    async def half_done():
        progress = (await cache.report()).get(cache_key(a)) and (await cache.report())[cache_key(a)].progress
        return progress and (progress.step, progress.done_bytes, progress.total_bytes) == ("downloading", MIB // 2, MIB)

    await eventually(half_done)
    await cache.cancel("a")  # while the hub is silent
    hub.go_on.set()
    with pytest.raises(FetchCancelled):
        await fetching
    (partial,) = paths.models.glob("*/*.partial")
    kept = partial.stat().st_size
    assert (MIB // 2 <= kept < MIB, on_disk(paths), (await cache.report())[cache_key(a)].error) == (True, [], None)

    assert (await cache.fetch(a)).path.read_bytes() == b"a" * MIB
    assert hub.downloads[-1] == ("model.safetensors", kept)


async def test_the_least_recently_used_model_is_evicted_and_one_in_use_never(hub, paths):
    cache = ModelCache([GPU], paths, CacheConfig(quota=3 * MIB + 1000))
    a, b, c, d, e = models = [publish(hub, name) for name in "abcde"]

    async def book(*booked):
        wanted = target_state(*models, bookings=[booking(model, GPU) for model in booked])
        for step in housekeeping_steps(wanted, ActualState((), {"node": await cache.report()})):
            await cache.retain(step.in_use, step.known)

    for model in (a, b, c):
        await cache.fetch(model)
    for age, name in enumerate("cba", start=1):
        os.utime(next(paths.models.glob(f".locks/acme--{name}@*.hold")), (0, 1000 - age))
    await book(a)
    await cache.fetch(d)
    assert (on_disk(paths), (await cache.report())[cache_key(b)].fetched) == (["a", "c", "d"], False)

    await book(a, c, d)
    with pytest.raises(SlotbookError, match="quota of 3 MiB has no room for acme/e"):
        await ModelCache([GPU], paths, CacheConfig(quota=3 * MIB + 1000)).fetch(e)  # another installation's, too
    await book(a, d)
    await cache.fetch(e)
    assert on_disk(paths) == ["a", "d", "e"]
    assert sum(path.stat().st_size for path in paths.models.rglob("*") if path.is_file()) < 3.1 * MIB


def test_two_downloads_cannot_count_on_the_same_disk_space(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=15 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    space, one, two = CacheDisk(tmp_path, CacheConfig(min_free=2 * MIB)), tmp_path / "one", tmp_path / "two"
    with (
        space.hold(one),
        space.hold(two),
        space.reserved(one, 10 * MIB, "one"),
        pytest.raises(SlotbookError, match="disk is too full for two"),
        space.reserved(two, 4 * MIB, "two"),
    ):
        pass


async def test_a_change_to_loaded_files_is_noticed_and_their_absence_is_not_held_against_them(hub, paths):
    cache, a = ModelCache([GPU], paths, CacheConfig()), publish(hub, "a")
    weights = await cache.fetch(a)
    assert await cache.verify(a, weights.digest) is True
    weights.path.write_bytes(b"b" * MIB)
    assert await cache.verify(a, weights.digest) is False
    weights.path.unlink()
    assert await cache.verify(a, weights.digest) is None


async def test_an_engine_keeps_its_files_when_its_models_name_is_given_to_other_weights(hub, paths):
    cache = ModelCache([GPU], paths, CacheConfig(quota=2 * MIB + 1000))
    old, other = publish(hub, "a"), publish(hub, "c")
    new = publish(hub, "b").model_copy(update={"name": "a", "min_replicas": 1})
    for model in (old, new):
        await cache.inspect(model)
    running = replace(actual_state([GPU], [engine(old, GPU)]), caches={"node": await cache.report()})
    (step,) = housekeeping_steps(target_state(new, other), running)
    await cache.retain(step.in_use, step.known)
    weights, _ = await asyncio.gather(cache.fetch(old), cache.fetch(new))
    with pytest.raises(SlotbookError, match="quota"):
        await cache.fetch(other)
    assert await cache.verify(old, weights.digest) is True


async def test_a_cpu_reads_for_untrusted_hosts_a_model_that_it_cannot_run_itself(hub, paths):
    embedder = publish(hub, "e").model_copy(update={"task": "embed"})
    cache = ModelCache([gpu("cpu-head", "head", "cpu")], paths, CacheConfig())
    with pytest.raises(SlotbookError, match=r"ONNX|onnx"):
        await cache.inspect(embedder)
    caches = {"head": await cache.report(), "lab": {cache_key(embedder): CacheStatus(embedder, inspected=True)}}
    assert ActualState(caches=caches, hosts={"lab": HostTerms("lab")}).metadata(embedder).format == "safetensors"
    assert ActualState(caches={"head": caches["head"]}).metadata(embedder) is None
