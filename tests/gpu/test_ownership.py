"""NVML, ownership, sleep and quarantine, without Ray or vLLM: on a simulated GPU, and a real one if there is one."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from cluster.common.errors import Conflict, Unavailable
from cluster.common.processes import is_alive
from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.devices.nvidia import find_gpus, read_gpu
from cluster.devices.simulated import memory_folder, simulated_gpu
from cluster.engines.adapter import gpu_environment
from cluster.protocol.devices import TOLERANCE_BYTES
from cluster.protocol.engines import EngineSpec, Footprint
from cluster.protocol.models import Weights
from cluster.runtime.local_device import LocalDevice
from cluster.runtime.owner import RuntimeOwner
from tests.support.waiting import eventually

HOLDER = Path(__file__).with_name("holder.py")
GPUS = find_gpus("node")
needs_gpu = pytest.mark.skipif(not GPUS, reason="NVML finds no NVIDIA GPU on this machine")


class NoFiles:
    def __init__(self):
        self.fetch_lock, self.away_for = asyncio.Lock(), 0

    async def fetch(self, model):
        if self.away_for:
            self.away_for -= 1
            raise Unavailable("restarting", "The cache is restarting.")
        async with self.fetch_lock:
            return Weights(Path("/"), "none", "digest")

    async def verify(self, model, digest):
        return None


class Bench:
    def __init__(self, device, paths):
        self.device, self.paths = device, paths
        self.environment = {"HOLDER_PID": str(paths.state / "holder.pid")}
        if device.kind == "simulated":
            self.environment["SIMULATED_MEMORY"] = str(memory_folder(paths.run, device.id))
        self.strays = []

    @asynccontextmanager
    async def owned(self):
        self.restart_owner()
        try:
            yield
        finally:
            for stray in self.strays:
                with suppress(psutil.NoSuchProcess):
                    stray.kill()
            await self.owner.close()

    def restart_owner(self):
        """As Ray does: the old one runs no further, and only the constructor runs again."""
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        self.files = NoFiles()
        self.owner = RuntimeOwner(
            self.device, self.paths, self.files, memory_returns_within_s=10 if self.device.kind == "gpu" else 0.2
        )

    def spec(self, name="m", **environment):
        model = ModelConfig(name=name, source="a/b", engine_env=self.environment | environment)
        return EngineSpec(model, "vllm", 100, 4, (self.device,), Footprint(5 * GIB, 0, 0, 0), sleeps=True)

    async def start(self, **environment):
        await self.owner.start(self.spec(**environment))
        return await self.engine_when(lambda engine: engine.state == "ready")

    async def engine_when(self, condition):
        async def found():
            (engine,) = (await self.owner.report()).engines
            assert engine.state != "failed", engine.failure
            return condition(engine) and engine

        return await eventually(found)

    async def sleep(self, engine):
        await self.owner.drain(engine.spec.id, None)
        await self.owner.sleep(engine.spec.id)
        return await self.owner.report()

    def holder(self):
        return psutil.Process(int(Path(self.environment["HOLDER_PID"]).read_text()))

    async def used(self):
        return (await self.owner.report()).reading.used_bytes


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_gpu)])
def bench(request, paths, tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{HOLDER}" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return Bench(GPUS[0] if request.param == "real" else simulated_gpu("node", "0"), paths)


@needs_gpu
def test_nvml_reads_each_gpu_by_its_uuid():
    for device in GPUS:
        reading = read_gpu(device.id)
        assert device.id.startswith("GPU-")
        assert reading.used_bytes is None or 0 <= reading.used_bytes <= device.memory_bytes
        assert reading.temperature_c is None or 0 < reading.temperature_c < 120


async def test_stopping_ends_the_whole_tree_and_sees_the_memory_come_back(bench):
    async with bench.owned():
        before = await bench.used()
        engine, holder = await bench.start(), bench.holder()
        assert GIB <= engine.memory_bytes < 2 * GIB  # measured, where 5 GiB was estimated
        await asyncio.gather(bench.owner.stop(engine.spec.id), bench.owner.stop(engine.spec.id))
        report = await bench.owner.report()
        assert (report.state, report.engines, is_alive(holder)) == ("ready", (), False)
        assert report.reading.used_bytes <= before + TOLERANCE_BYTES
        assert not Path(engine.socket).exists()


async def test_a_killed_engines_orphans_are_ended_before_the_next_generation_starts(bench):
    async with bench.owned():
        first, orphan = await bench.start(), bench.holder()
        psutil.Process(first.pid).kill()
        second = await bench.engine_when(lambda engine: engine.state == "ready" and engine.pid != first.pid)
        assert (second.generation, is_alive(orphan)) == (first.generation + 1, False)
        assert second.socket != first.socket


async def test_an_engine_waits_for_a_cache_that_is_restarting_however_often_it_has_to_ask(bench, monkeypatch):
    monkeypatch.setattr("cluster.runtime.engine.RESTART_AFTER", timedelta(milliseconds=10))
    async with bench.owned():
        bench.files.away_for = 7
        assert (await bench.start()).error is None


async def test_memory_that_stays_taken_quarantines_the_device_until_it_is_seen_to_be_free(bench):
    async with bench.owned():
        engine = await bench.start(ESCAPE="1")
        bench.strays.append(stray := bench.holder())
        async with bench.files.fetch_lock:  # so that the waiter comes second
            await bench.owner.start(bench.spec("waiter"))
            process, stopping = psutil.Process(engine.pid), asyncio.create_task(bench.owner.stop(engine.spec.id))
            await eventually(lambda: not is_alive(process))
        await stopping
        (waiter,) = await eventually(lambda: failed(bench.owner))
        assert "is quarantined" in waiter.error

        bench.restart_owner()
        report = await bench.owner.report()
        assert (report.state, "of its memory stayed taken" in report.cause) == ("restart_required", True)
        with pytest.raises(Conflict, match="is quarantined"):
            await bench.owner.start(bench.spec())
        with pytest.raises(Conflict, match="still taken"):
            await bench.owner.clear_quarantine()

        assert is_alive(stray)  # it bears no mark, so it was never signalled
        stray.kill()
        await eventually(lambda: not is_alive(stray))
        await bench.owner.clear_quarantine()
        assert (await bench.owner.report()).state == "ready"


async def failed(owner):
    return [engine for engine in (await owner.report()).engines if engine.state == "failed"]


async def test_a_restarted_owner_adopts_its_engine(bench):
    async with bench.owned():
        engine, holder = await bench.start(), bench.holder()
        bench.restart_owner()
        assert (await bench.owner.report()).engines == (engine,)
        await bench.owner.stop(engine.spec.id)
        assert ((await bench.owner.report()).state, is_alive(holder)) == ("ready", False)


async def test_a_stranger_with_a_recorded_id_is_not_taken_for_the_engine(bench):
    async with bench.owned():
        engine = await bench.start()
        bench.strays.append(stranger := psutil.Popen(["sleep", "600"]))
        (record,) = (bench.paths.run / "engines").glob("*.json")
        record.write_text(record.read_text().replace(f'"pid":{engine.pid}', f'"pid":{stranger.pid}'))
        bench.restart_owner()
        await bench.engine_when(lambda found: found.state == "ready" and found.generation > engine.generation)
        assert is_alive(stranger)


async def test_a_foreign_process_counts_as_taken_raises_a_warning_and_causes_no_quarantine(bench):
    async with bench.owned():
        engine = await bench.start()
        before = await bench.owner.report()
        environment = os.environ | bench.environment | gpu_environment((bench.device,))
        foreign = psutil.Popen([sys.executable, HOLDER, "hold"], env=environment, stdout=subprocess.PIPE)
        bench.strays.append(foreign)
        foreign.stdout.readline()
        report = await bench.owner.report()
        assert report.foreign_bytes >= before.foreign_bytes + GIB
        assert len(report.warnings) == len(before.warnings) + 1
        await bench.owner.stop(engine.spec.id)
        assert ((await bench.owner.report()).state, is_alive(foreign)) == ("ready", True)


@pytest.mark.parametrize("by_process", [True, False])
async def test_a_neighbours_load_neither_holds_up_a_restart_nor_is_taken_for_a_leak(bench, monkeypatch, by_process):
    async def engines():
        return {engine.spec.model.name: engine for engine in (await bench.owner.report()).engines}

    async def without_processes(local, read=LocalDevice.read):
        return replace(await read(local), processes={})

    if not by_process:
        monkeypatch.setattr(LocalDevice, "read", without_processes)
    async with bench.owned():
        first, holder = await bench.start(), bench.holder()
        if by_process and holder.pid not in (await bench.owner.report()).reading.processes:
            pytest.skip("this driver does not show our process ids")
        await bench.owner.start(bench.spec("neighbour", NEVER_READY="1" * by_process))
        await eventually(lambda: bench.owner._context.lock.holder)
        if by_process:
            psutil.Process(first.pid).kill()

            async def restarted():
                return (engine := (await engines())["m"]).state == "ready" and engine.pid != first.pid

            await eventually(restarted)
        await bench.owner.stop(first.spec.id)
        assert ((await bench.owner.report()).state, list(await engines())) == ("ready", ["neighbour"])


@pytest.mark.parametrize("by_process", [True, False])
async def test_a_sleeper_is_counted_at_what_it_keeps_and_wakes_as_a_new_generation(bench, monkeypatch, by_process):
    async def without_processes(local, read=LocalDevice.read):
        return replace(await read(local), processes={})

    if not by_process:
        monkeypatch.setattr(LocalDevice, "read", without_processes)
    async with bench.owned():
        first, awake = await bench.start(), await bench.owner.report()
        report = await bench.sleep(first)
        (sleeper,) = report.asleep
        assert (report.engines, sleeper.awake_bytes, sleeper.host_bytes) == ((), first.memory_bytes, 5 * GIB)
        assert 0 < sleeper.memory_bytes <= first.memory_bytes - GIB + TOLERANCE_BYTES
        assert report.reading.used_bytes <= awake.reading.used_bytes - GIB + TOLERANCE_BYTES
        assert report.foreign_bytes <= awake.foreign_bytes + TOLERANCE_BYTES

        bench.restart_owner()
        woken = await bench.start()
        assert (woken.pid, woken.generation, woken.wake_s is None) == (first.pid, first.generation + 1, False)
        assert (Path(first.socket).exists(), woken.memory_bytes >= first.memory_bytes) == (False, True)

        await bench.sleep(woken)
        await bench.owner.stop(first.spec.id)
        report = await bench.owner.report()
        assert (report.state, report.asleep, Path(woken.socket).exists()) == ("ready", (), False)


@pytest.mark.parametrize(("fault", "said"), [("fails", "answered 500"), ("hangs", "no answer"), ("pretends", "kept")])
async def test_an_engine_that_does_not_sleep_is_stopped(bench, monkeypatch, fault, said):
    if fault == "hangs":
        monkeypatch.setattr("cluster.runtime.engine._LONGEST_SLEEP_S", 0.1)
    async with bench.owned():
        engine, holder = await bench.start(SLEEP=fault), bench.holder()
        report = await bench.sleep(engine)
        (engine,) = report.engines
        assert (report.state, report.asleep, engine.state, is_alive(holder)) == ("ready", (), "stopping", False)
        assert (said in engine.error, engine.host_bytes) == (True, 0)


@pytest.mark.parametrize("fault", ["fails", "hangs"])
async def test_an_engine_that_does_not_wake_is_started_anew(bench, monkeypatch, fault):
    monkeypatch.setattr("cluster.runtime.engine._WAKE_WITHIN_S", 0.1)
    async with bench.owned():
        first, holder = await bench.start(WAKE_UP=fault), bench.holder()
        await bench.sleep(first)
        second = await bench.start(WAKE_UP=fault)
        assert (second.pid != first.pid, second.wake_s, second.host_bytes, is_alive(holder)) == (True, None, 0, False)


async def test_a_sleeper_that_dies_is_not_restarted(bench):
    async with bench.owned():
        engine, holder = await bench.start(), bench.holder()
        await bench.sleep(engine)
        psutil.Process(engine.pid).kill()
        await eventually(lambda: not is_alive(holder))
        await bench.engine_when(lambda found: found.state == "stopping")


async def test_an_engine_that_refuses_sleep_mode_starts_without_it(bench):
    async with bench.owned():
        engine = await bench.start(REFUSES="--enable-sleep-mode")
        assert (engine.spec.sleeps, engine.error) == (False, None)


async def test_an_engine_that_refuses_lora_serves_its_base_and_says_why_it_has_no_adapter(bench):
    spec = bench.spec(REFUSES="--enable-lora")
    model = ModelConfig(**spec.model.model_dump(exclude_unset=True), adapters={"sql": "a/sql"})
    async with bench.owned():
        await bench.owner.start(replace(spec, model=model))
        engine = await bench.engine_when(
            lambda found: found.state == "ready" and all(lora.error for lora in found.loras.values())
        )
        assert ["--enable-lora is not supported" in lora.error for lora in engine.loras.values()] == [True]
