"""Everything that is particular to an engine, and the child process that runs one.

Start with `adapter`, which each of `vllm`, `llamacpp`, `onnx` and `simulated` implements. `dialects` holds the ways in
which their APIs differ. `embedder` and `simulator` are the two engines that are part of Slotbook. `start_failure` reads
an engine's log, and `vllm_needs` checks the machine for `doctor`.

To add an engine, write a module here with a subclass of `EngineAdapter`, and register it in `cluster.config.engines`.
"""
