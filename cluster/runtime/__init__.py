"""Runs engines on one device, and accounts for their memory.

Start with `owner`, the actor that alone starts and stops engines there. It has an `engine.EngineSupervisor` for each,
whose `loras.LoraLoader` keeps the engine's LoRA adapters.
They keep what they know on disk (`engine_registry`, `local_device`), so that engines outlive a restart of their owner.
"""
