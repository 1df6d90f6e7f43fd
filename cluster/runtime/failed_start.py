"""Decides whether an engine that ended while starting is tried again, and with what."""

from dataclasses import replace

from cluster.devices.fit import with_shorter_context, with_smaller_pool
from cluster.engines.process import EngineProcess
from cluster.protocol.booking import EngineSize
from cluster.protocol.engines import EngineSpec


def judge_failed_start(spec: EngineSpec, process: EngineProcess, *, is_first: bool) -> tuple[str, EngineSpec | None]:
    """Returns what to tell the operator, and the engine to try next, if any.

    Only a first start may shrink, since seats may later be sold that the spec does not know of.
    """
    failure = process.read_start_failure()
    what = f"Engine {spec.id} ({spec.engine}) {process.how_it_ended()} while starting. {failure.cause}".strip()
    if spec.sleeps and failure.blames(r"sleep.mode|cumem"):  # Some virtual GPUs lack what its allocator needs.
        return f"{what} It is started without sleep mode.", replace(spec, sleeps=False)
    if spec.takes_loras and failure.blames(r"\blora"):  # Not every architecture has it.
        return f"{what} It is started without LoRA.", replace(spec, lora_error=failure.cause)
    if is_first and failure.longest_context and (shorter := with_shorter_context(spec, failure.longest_context)):
        return f"{what} Its context is cut to {shorter.context} tokens.", shorter
    smaller = with_smaller_pool(spec) if is_first and failure.is_out_of_memory else None
    if smaller and smaller.size().covers(spec.sold or EngineSize()):
        return f"{what} Its KV cache is cut to {smaller.footprint.kv_tokens} tokens.", smaller
    # An engine that refuses its very first start will refuse the next, but one that was killed may not.
    refused = is_first and (failure.is_out_of_memory or (process.exit_code or 0) >= 0)
    cure = "Its KV cache cannot shrink, since seats were sold on it. Free some memory." if smaller else failure.cure
    return f"{what} {cure} Its log is {process.log}.", None if refused else spec
