"""The simulator's flags. Those that vLLM has too mean what they mean there."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from cluster.engines.simulator.batch import RunningBatch, Settings
from cluster.engines.simulator.blocks import BLOCK_SIZE
from cluster.engines.simulator.costs import Costs, LinearCosts, NoisyCosts
from cluster.engines.simulator.shapes import SHAPES

_LINEAR_MS = {
    "step": (10, "the cost of a step"),
    "sequence": (0.5, "more for each sequence in the step"),
    "prefill": (0.05, "more for each new prompt token"),
    "context": (0, "more for each token of context in the step"),
}


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="simulator", usage="%(prog)s [options]", allow_abbrev=False)
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--uds", help="listen on this unix socket")
    where.add_argument("--port", type=int, help="listen on this port of 127.0.0.1")

    vllm = parser.add_argument_group("as in vLLM")
    vllm.add_argument("--served-model-name", default="simulated")
    vllm.add_argument("--max-model-len", type=_positive, default=4096)
    vllm.add_argument("--max-num-seqs", type=_positive, default=4)
    vllm.add_argument("--max-num-batched-tokens", type=_positive, help="by default the shape's, or else no limit")
    vllm.add_argument("--long-prefill-token-threshold", type=int, default=0)
    vllm.add_argument("--enable-chunked-prefill", action=argparse.BooleanOptionalAction, default=True)
    vllm.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    vllm.add_argument("--enable-prompt-tokens-details", action=argparse.BooleanOptionalAction, default=False)
    vllm.add_argument("--scheduling-policy", choices=("fcfs", "priority"), default="fcfs")
    vllm.add_argument("--block-size", type=_positive, default=BLOCK_SIZE)
    vllm.add_argument("--num-gpu-blocks-override", type=_positive, help="by default the shape's, or else enough")
    vllm.add_argument("--enable-lora", action="store_true", help="each adapter gives other text")
    vllm.add_argument("--enable-sleep-mode", action=argparse.BooleanOptionalAction, default=False)
    vllm.add_argument("--reasoning-parser", help="with any name, the model reasons")
    vllm.add_argument("--tool-call-parser", help="with any name, the model calls the tools that it is given")

    costs = parser.add_argument_group("costs")
    costs.add_argument("--shape", choices=SHAPES, help="imitate this model and GPU, in place of the next four")
    for name, (_, meaning) in _LINEAR_MS.items():
        costs.add_argument(f"--{name}-ms", type=float, help=meaning)
    costs.add_argument("--noise", type=float, default=0, help="the share by which a step's time varies, such as 0.05")
    costs.add_argument("--seed", type=int, default=0, help="of the noise")
    costs.add_argument("--load-s", type=float, default=0, help="how long it takes to start")

    sleep = parser.add_argument_group("sleep mode")
    sleep.add_argument("--sleep-s", type=float, default=0, help="how long it takes to go to sleep")
    sleep.add_argument("--wake-s", type=float, default=0, help="how long it takes to wake")
    sleep.add_argument("--asleep-gib", type=float, default=0.5, help="what stays on each simulated GPU meanwhile")

    parser.add_argument("--weights", default="", help="another value gives other text")
    parser.add_argument("--part-tokens", type=_positive, default=20, help="the mean length of reasoning or of a call")
    parser.add_argument("--memory-gib", type=float, default=0, help="taken on each simulated GPU")
    parser.add_argument("--memory-folder", type=Path, action="append", default=[], help="a simulated GPU")
    parser.add_argument("--leak", action="store_true", help="leave the memory taken when it ends")
    return parser.parse_args(arguments)


def new_batch(options: argparse.Namespace) -> RunningBatch:
    """Returns the batch that the options describe. It ends the program on those with which vLLM would not start."""
    shape, context, block_size = SHAPES.get(options.shape), options.max_model_len, options.block_size
    context_blocks = -(-context // block_size)
    blocks = shape.kv_tokens // block_size if shape else options.max_num_seqs * context_blocks
    if options.num_gpu_blocks_override:
        blocks = options.num_gpu_blocks_override - 1  # vLLM keeps one as a placeholder.
    if blocks < context_blocks:
        sys.exit(f"KV memory holds {blocks * block_size} tokens, which is less than --max-model-len.")
    least_budget = max(options.max_num_seqs, 0 if options.enable_chunked_prefill else context)
    budget = options.max_num_batched_tokens or max(least_budget, shape.max_num_batched_tokens if shape else sys.maxsize)
    if budget < least_budget:
        sys.exit("--max-num-batched-tokens must be at least --max-num-seqs, and without chunks --max-model-len.")
    if options.long_prefill_token_threshold < 0:
        sys.exit("--long-prefill-token-threshold must not be negative.")
    settings = Settings(
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=budget,
        long_prefill_token_threshold=options.long_prefill_token_threshold,
        enable_chunked_prefill=options.enable_chunked_prefill,
        enable_prefix_caching=options.enable_prefix_caching,
        scheduling_policy=options.scheduling_policy,
        block_size=block_size,
        kv_tokens=blocks * block_size,
    )
    costs = _costs(options)
    return RunningBatch(settings, NoisyCosts(costs, options.noise, options.seed) if options.noise else costs)


def _costs(options: argparse.Namespace) -> Costs:
    given = {name: ms for name in _LINEAR_MS if (ms := getattr(options, f"{name}_ms")) is not None}
    if not options.shape:
        return LinearCosts(*(given.get(name, default) / 1000 for name, (default, _) in _LINEAR_MS.items()))
    if given:
        sys.exit(f"--shape sets the costs, so leave out --{next(iter(given))}-ms.")
    return SHAPES[options.shape].costs


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)
