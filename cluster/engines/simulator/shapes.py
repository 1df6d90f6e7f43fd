"""Models on GPUs that the simulator can imitate. The figures are estimates from their sizes and data sheets."""

from dataclasses import dataclass

from cluster.engines.simulator.costs import RooflineCosts


@dataclass(frozen=True)
class EngineShape:
    costs: RooflineCosts
    kv_tokens: int
    """So many tokens fit in the memory that the weights leave."""
    max_num_batched_tokens: int
    """vLLM's default depends on the GPU."""


SHAPES = {
    # With 8-bit weights: about 15 ms a step, 0.13 ms a prompt token and 85 ns a token of context.
    "32b-h100": EngineShape(
        RooflineCosts(
            bytes_per_s=3.08e12,
            flops_per_s=550e12,
            overhead_s=0.004,
            weights_bytes=33e9,
            active_parameters=32e9,
            kv_token_bytes=262_144,
            attention_width=64 * 64 * 128,
        ),
        kv_tokens=140_000,
        max_num_batched_tokens=8192,
    ),
    # With 8-bit weights and 16-bit arithmetic: prefill is slow, and few long prompts fit.
    "8b-rtx3090": EngineShape(
        RooflineCosts(
            bytes_per_s=0.8e12,
            flops_per_s=58e12,
            overhead_s=0.002,
            weights_bytes=8.5e9,
            active_parameters=7.5e9,
            kv_token_bytes=131_072,
            attention_width=32 * 32 * 128,
        ),
        kv_tokens=80_000,
        max_num_batched_tokens=2048,
    ),
    # With 16-bit weights: a step is slow, but more sequences and more context add little to it.
    "70b-4xh100": EngineShape(
        RooflineCosts(
            bytes_per_s=4 * 2.8e12,
            flops_per_s=4 * 450e12,
            overhead_s=0.005,
            weights_bytes=139e9,
            active_parameters=69.5e9,
            kv_token_bytes=327_680,
            attention_width=80 * 64 * 128,
        ),
        kv_tokens=410_000,
        max_num_batched_tokens=8192,
    ),
    # A mixture of experts with 3B active parameters: fast alone, much slower at 16 sequences, and then nearly flat.
    "30b-moe-h200": EngineShape(
        RooflineCosts(
            bytes_per_s=3.8e12,
            flops_per_s=300e12,
            overhead_s=0.0035,
            weights_bytes=2.5e9,
            active_parameters=3e9,
            kv_token_bytes=98_304,
            attention_width=48 * 32 * 128,
            experts_bytes=58e9,
            experts_share=8 / 128,
        ),
        kv_tokens=620_000,
        max_num_batched_tokens=8192,
    ),
}
