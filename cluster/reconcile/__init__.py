"""Makes the engines that run match the ledger's target state.

Start with `loop`, which asks the actors what runs, has the pure `plan` compare that with the target, and applies the
`steps` that result. The plan first sorts the running engines (`inventory`), and then finds devices for the missing ones
(`search`). `sleepers` decides which engines sleep instead of stopping.
`batches` says how many engines batches want, and what they may take for them.
"""
