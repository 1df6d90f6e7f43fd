"""Names the small real model, and the one answer of its that a test may rely on."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
ANSWER, ANSWER_TOKENS = "The capital of France is Paris", 6
"""Ask for no more, even at temperature 0: where it stops is a near tie, which a cached prompt or a batch tips."""
