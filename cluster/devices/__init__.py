"""GPUs, CPUs and simulated GPUs, and what fits on them."""
