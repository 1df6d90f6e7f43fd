"""A start that fails is explained by its root cause, and one that ran out of memory is tried with a smaller pool.

The logs have the shape of real ones from vLLM and llama.cpp, with their frames left out.
"""

import os
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest

from cluster.booking.calendar import Calendar
from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.devices.fit import engine_spec
from cluster.devices.node import find_devices
from cluster.engines.start_failure import find_start_failure
from cluster.models.actor import ModelCache
from cluster.models.store import ModelStore
from cluster.protocol.booking import EngineSize, Seat
from cluster.runtime import engine as supervisor
from cluster.runtime.failed_start import judge_failed_start
from cluster.runtime.owner import RuntimeOwner
from tests.support.builders import booking, gpu, model
from tests.support.published import FACTS
from tests.support.tiny_models import write_tiny_model
from tests.support.waiting import eventually


def raised(exception, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "x.py", line 1, in f', "    raise ValueError(1)"]
    return "".join(f"{prefix}{line}\n" for line in (*lines, *exception.split("\n")))


def from_worker(exception):
    worker = "(Worker_TP0 pid=71) ERROR 01-02 06:49:34 [multiproc_executor.py:953] "
    return (
        raised("ImportError: no such extra", "(APIServer pid=7) WARNING 01-02 06:49:01 [imports.py:9] ")
        + raised("ImportError: a broken plugin", "ERROR 01-02 06:49:02 [plugins.py:9] ")
        + f"{worker}WorkerProc failed to start.\n{raised(exception, worker)}"
        + "(EngineCore pid=8) ERROR 01-02 06:49:36 [core.py:1510] EngineCore failed to start.\n"
        + raised("Exception: WorkerProc initialization failed. See stack trace for root cause.", "(EngineCore pid=8) ")
        + raised("RuntimeError: Engine core initialization failed. See root cause above.", "(APIServer pid=7) ")
    )


NO_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
POOL_TOO_SMALL = (
    "ValueError: To serve at least one request with the model's max seq len (49152), (9.0 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (6.03 GiB). Based on the available memory, the estimated "
    "maximum model length is 31936. Try increasing `gpu_memory_utilization`"
)
NO_NVCC = "RuntimeError: Could not find nvcc"
UNKNOWN = "ValidationError: 1 validation error for ModelConfig\n  Value error, architecture X is not supported"
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
NO_BUFFER = "ggml_aligned_malloc: insufficient memory (attempted to allocate 18000.00 MB)"


@pytest.mark.parametrize(
    ("log", "cause", "cure"),
    [
        (from_worker(NO_MEMORY), f"{NO_MEMORY}.", "Lower its context"),
        (from_worker(NO_NVCC), f"{NO_NVCC}.", "slotbook doctor"),
        (raised(UNKNOWN, "(APIServer pid=7) "), f"{' '.join(UNKNOWN.split())}.", "Correct its source"),
        (raised("KeyError: 'x'") + CHAINED + raised("TypeError: y"), "KeyError: 'x'. TypeError: y.", "Correct"),
        (raised("TypeError: --tool-call-parser x cannot be used"), None, "tool_parser"),
        (raised("ValueError: Please pass trust_remote_code=True"), None, "--trust-remote-code"),
        ("usage: vllm [-h]\nvllm serve: error: unrecognized arguments: --x\n", "unrecognized arguments: --x.", ""),
        (f"0.00.226.215 E {NO_BUFFER}\n" + "0.00.227.000 E b\n" * 9, f"{NO_BUFFER}. b. b.", "Lower its context"),
        ("error: invalid argument: --x\n", "invalid argument: --x.", "engine_args"),
        ("0.1 E unknown model architecture: 'qwen35'", "unknown model architecture: 'qwen35'.", "newer llama-server"),
        ("Loading\n", "", "Correct its source"),
    ],
)
def test_the_root_cause_is_found(log, cause, cure):
    failure = find_start_failure(log)
    assert failure.cause == (f"{log.splitlines()[-1]}." if cause is None else cause)
    assert cure in failure.cure
    assert failure.is_out_of_memory == (cure == "Lower its context")


@pytest.fixture
def start(paths, tmp_path, monkeypatch):
    """Starts a `vllm` that runs out of memory unless its pool is at most some share of the one that was planned."""
    cpu = find_devices("node")[-1]
    config = ModelConfig(name="m", source=str(write_tiny_model(tmp_path / "m")), engine="vllm", context=64, slots=64)
    spec = engine_spec(config, ModelStore(paths.models, CacheConfig()).inspect(config), (cpu,), 8 * GIB)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(supervisor, "RESTART_AFTER", supervisor.RESTART_AFTER / 100)
    (tmp_path / "log").write_text(from_worker(NO_MEMORY))

    async def start(fitting, sold):
        (tmp_path / "vllm").write_text(
            "#!/bin/sh\nsocket=$4\n"
            'while [ "$1" != --kv-cache-memory-bytes ]; do shift; done\n'
            f"[ $2 -gt {int(fitting * spec.footprint.kv_bytes)} ] && cat {tmp_path}/log && exit 1\n"
            f"exec {sys.executable} -m cluster.engines.simulator --uds $socket\n"
        )
        (tmp_path / "vllm").chmod(0o755)
        owner = RuntimeOwner(cpu, paths, ModelCache([cpu], paths, CacheConfig()))
        try:
            await owner.start(replace(spec, sold=EngineSize(kv_tokens=int(sold * spec.footprint.kv_tokens))))
            (engine,) = owner._engines.values()
            await eventually(lambda: engine.status.state in ("ready", "failed"))
            assert (engine.status.spec.context, engine.status.spec.slots) == (64, 64)
            return engine.status, engine.status.spec.footprint.kv_tokens / spec.footprint.kv_tokens
        finally:
            await owner.close()

    return start


async def test_a_start_that_runs_out_of_memory_gets_a_smaller_pool(start):
    engine, share = await start(fitting=0.6, sold=0.5)
    assert (engine.state, engine.generation, engine.error) == ("ready", 3, None)
    assert 0.5 <= share <= 0.6


async def test_the_pool_never_shrinks_below_what_was_sold(start):
    engine, share = await start(fitting=0.6, sold=0.7)
    assert (engine.state, engine.generation, share >= 0.7) == ("failed", 2, True)
    assert NO_MEMORY in engine.failure
    assert "seats were sold" in engine.failure
    assert "See root cause" not in engine.failure


async def test_the_tries_are_few(start):
    engine, _ = await start(fitting=0, sold=0)
    assert (engine.state, engine.generation) == ("failed", 6)


@pytest.mark.parametrize(
    ("keys", "sold", "context"), [({}, None, 24_576), ({"context": 49_152}, None, None), ({}, EngineSize(32_768), None)]
)
def test_a_derived_context_gives_way_to_what_vllm_says_that_its_pool_holds(keys, sold, context):
    config = ModelConfig(name="m", source="a/b", **keys)
    spec = engine_spec(config, FACTS["Llama-3.1-8B"], (gpu("a", kind="gpu", gib=24),), 24 * GIB, sold)
    process = Mock(exit_code=1, read_start_failure=lambda: find_start_failure(raised(POOL_TOO_SMALL)))
    message, retry = judge_failed_start(spec, process, is_first=True)
    assert retry == (context and replace(spec, context=context))
    assert ("cut to 24576" if context else "Lower its context to that length") in message


def test_what_was_sold_is_the_most_that_seats_need_at_once():
    calendar, seat = Calendar(), Seat(10, streams=2, prompt_tokens=4000)
    seats = [booking(model(), gpu("a"), at=at, id=f"bk-{at}", seat=seat) for at in (0, 20, 50, 9000)]
    for made in (*seats, booking(model(), gpu("b"))):
        calendar.replace_claim(None, made)
    assert calendar.sold()["m", ("a",)].kv_tokens == 20_000
    calendar.replace_claim(seats.pop(1), None)
    assert calendar.sold()["m", ("a",)].kv_tokens == 10_000
    for made in seats:
        calendar.replace_claim(made, None)
    assert calendar.sold() == {("m", ("b",)): EngineSize()}
