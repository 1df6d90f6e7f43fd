"""An engine without a model, which speaks vLLM's dialect, schedules as vLLM does and generates deterministic text.

Start with `batch`, which needs no clock: it keeps KV memory in `blocks`, and times a step with `costs` or `shapes`.
`server` plans each response with `answers`, takes its words from `text` and its reasoning and tool calls from
`markup`, and runs the batch with `stepper`.

It shares nothing with Slotbook's own model of an engine, so that it can show that model to be wrong.
"""
