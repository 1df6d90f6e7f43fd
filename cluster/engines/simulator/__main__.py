"""Runs the simulator. `python -m cluster.engines.simulator --help` lists its options."""

import argparse
import asyncio
import signal

from cluster.engines.serving import listen
from cluster.engines.simulator.markup import Habits
from cluster.engines.simulator.memory import GpuMemory
from cluster.engines.simulator.options import new_batch, parse
from cluster.engines.simulator.server import Simulator
from cluster.engines.simulator.stepper import Stepper


async def serve(options: argparse.Namespace) -> None:
    name, stepper = options.served_model_name, Stepper(new_batch(options))
    memory = GpuMemory(options, stepper)
    memory.take(options.memory_gib)
    await asyncio.sleep(options.load_s)
    habits = Habits(bool(options.reasoning_parser), bool(options.tool_call_parser), options.part_tokens)
    details = options.enable_prompt_tokens_details
    simulator = Simulator(name, options.max_model_len, options.weights, stepper, details, habits)
    # After this signal it stays healthy and generates nothing, as a real engine does whose GPU hangs.
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, setattr, stepper, "stuck", True)

    routes = simulator.routes() + memory.routes() + (simulator.lora_routes() if options.enable_lora else [])
    await listen(routes, name, uds=options.uds, port=options.port)
    await stepper.step_forever()


if __name__ == "__main__":
    asyncio.run(serve(parse()))
