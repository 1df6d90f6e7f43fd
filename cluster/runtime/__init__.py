"""Runs engines on one device, and accounts for their memory.

Start with `owner`, the actor that alone starts and stops engines there. It has an `engine.EngineSupervisor` for each,
which leaves the engine's memory to `engine_memory`, its LoRA adapters to `loras` and retries to `failed_start`.
They keep what they know on disk (`engine_registry`, `local_device`), so that engines outlive a restart of their owner.
The owner also has a `workspace.WorkspaceSupervisor`, for what a booking of bare GPUs runs.
"""
