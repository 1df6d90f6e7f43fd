"""The simulator's command line. `python -m cluster.engines.simulator --help` lists its options."""

import argparse
import asyncio
import signal
from pathlib import Path

from cluster.common.units import GIB
from cluster.devices.simulated import take_memory
from cluster.engines.serving import listen
from cluster.engines.simulator.batch import Batch, Settings
from cluster.engines.simulator.costs import LinearCosts
from cluster.engines.simulator.server import Simulator


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="simulator", usage="%(prog)s [options]", allow_abbrev=False)
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--uds", help="listen on this unix socket")
    where.add_argument("--port", type=int, help="listen on this port of 127.0.0.1")
    parser.add_argument("--served-model-name", default="simulated")
    parser.add_argument("--max-model-len", type=int, default=4096)
    parser.add_argument("--max-num-seqs", type=int, default=4)
    parser.add_argument("--step-ms", type=float, default=10, help="the cost of a step")
    parser.add_argument("--sequence-ms", type=float, default=0.5, help="more for each sequence in the step")
    parser.add_argument("--prefill-ms", type=float, default=0.05, help="more for each new prompt token")
    parser.add_argument("--context-ms", type=float, default=0, help="more for each token of context in the step")
    parser.add_argument("--load-s", type=float, default=0, help="how long it takes to start")
    parser.add_argument("--weights", default="", help="another value gives other text")
    parser.add_argument("--memory-gib", type=float, default=0, help="taken on each simulated GPU")
    parser.add_argument("--memory-folder", type=Path, action="append", default=[], help="a simulated GPU")
    parser.add_argument("--leak", action="store_true", help="leave the memory taken when it ends")
    return parser.parse_args()


async def serve(options: argparse.Namespace) -> None:
    for folder in options.memory_folder:
        take_memory(folder, int(options.memory_gib * GIB), leak=options.leak)
    await asyncio.sleep(options.load_s)
    milliseconds = (options.step_ms, options.sequence_ms, options.prefill_ms, options.context_ms)
    costs = LinearCosts(*(ms / 1000 for ms in milliseconds))
    batch = Batch(Settings(options.max_num_seqs), costs)
    simulator = Simulator(options.served_model_name, options.max_model_len, options.weights, batch)
    # After this signal it stays healthy and generates nothing, as a real engine does whose GPU hangs.
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, setattr, simulator, "stuck", True)

    await listen(simulator.routes(), options.served_model_name, uds=options.uds, port=options.port)
    await simulator.step_forever()


if __name__ == "__main__":
    asyncio.run(serve(parse()))
