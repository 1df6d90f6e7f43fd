"""Makes the engines that run match the ledger's target state.

Start with `loop`, which asks the actors what runs, has the pure `plan` compare that with the target, and applies the
`steps` that result. The plan first sorts the running engines (`inventory`). For each missing one the `starter` then
finds devices (`search`), or says why there are none (`shortages`). `sleepers` decides which engines sleep instead of
stopping. `batches` says how many engines batches want, and what they may take for them. In a large cluster `polls`
chooses the actors to ask, and the nodes take `turns` at a long plan's steps.
"""
