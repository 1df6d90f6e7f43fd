"""The scheduler's constants. All else that it knows of an engine comes from the step model, which has two margins."""

QUICK_S = 0.35
"""People do not notice a first token that takes this long, so spot work queues no more prefill ahead of a seat."""
JITTER_S = 0.03
"""The event loop and the network move a token's arrival by up to this much, so no shorter time can be trusted."""
UNSEEN_TOKENS = 3
"""This many tokens may come before a new prompt is read: one on its way, one being made, and one begun meanwhile."""
SMOOTHING = 0.2
"""An average moves this part of the way toward a new reading, so that it follows about the last five."""
PATIENCE_S = 10
"""Whatever is only a guess, such as an old reading or a seat's expected return, holds nothing up for longer."""
TURN_S = 2
"""Small requests pass a large one for this long and then wait for this long, so that neither kind starves."""
BORROWING_MARGIN = 2
"""Borrowing must save this many times what it costs, since the saving is a guess and the cost is certain."""
AFFINITY_MARGIN = 0.25
"""A key or an opening alone draws nothing to a replica that is fuller than the emptiest by this share of its slots."""
AFFINITY_SLOTS = 8
"""A long prompt goes to its conversation's node although that has this many fewer free slots than another."""
CONVERSATION_TOKENS = 32_000
"""Having seen its key or opening outweighs this much other work, which is more than replicas usually differ by."""
OWN_PREFIX_WEIGHT = 16
"""A cached token outweighs this many of other work, since reading it again holds up every stream of a batch."""
SHARED_PREFIX_WEIGHT = 3
"""A prefix that conversations share weighs less, since it is read once on each replica and then serves them all."""
FILL_HORIZON_TOKENS = 200_000
"""Caches are filled alike over about this many tokens, which is as much as one of them holds."""
UNPROFILED_PREFILL_TOKENS_PER_S = 10_000
"""A replica that has no profile is taken to read prompts as fast as a large GPU does, so little is waited for it."""
REMEMBERED_PREFIXES = 20_000
"""A table of prefixes has at most this many. As blocks they are five million tokens, more than a KV cache holds."""
REPORTED_CONVERSATIONS = 32
"""A heartbeat names at most this many conversations of a model, since every gateway is sent every other's."""
REMEMBERED_GAPS = 8
"""A booking's next request is predicted from this many gaps, which is enough to show a rhythm and soon forgotten."""
ROUNDS_SAVED = 2
"""A tenant that uses less than its share saves up at most this many turns of every running request."""
BLOCKED_WRITE_S = 0.005
"""A write to a socket with room takes far less than this, so one that takes longer has waited for its client."""
AVOID_FAILED_S = 2
"""A replica or node that has just failed is chosen last for this long, by when a probe or a heartbeat has told more."""
RESCHEDULE_EVERY_S, BATCH_RESCHEDULE_EVERY_S = 0.01, 0.05
"""A pool whose capacity can come free by time alone is scheduled this often, and less often if that is for batches."""

BATCH_UNSTOPPABLE_S = 0.25
"""Where others may come, a batch starts no more prefill than this that preempting it would not stop."""
BATCH_QUIET_FACTOR, BATCH_QUIET_S = 20, 60
"""A prompt that takes longer starts once nobody else has come for this many times as long, or for this long."""
BATCH_DELAY_S = 0.05
"""Beyond the step that is under way, batch work may hold up another's first token for this long."""
BATCH_SLOWDOWN = 1.25
"""Batch answers may make others' steps this many times as long."""
BATCH_READING_SHARE, BATCH_STALL_S = 0.2, 1
"""Beside others' streams, batch prompts take this share of the time, and no more than this long at once."""
BATCH_GROWTH_SHARE = 0.3
"""KV memory is set aside for this share of what batch answers have yet to say."""
BATCH_KEEPS_PREFIX_S = 30
"""Batch work leaves another's long prompt in the prefix cache for this long, by when an agent has had its next turn."""
BATCH_CROWDED_S = 0.1
"""Batch work leaves a device that another model has used for this long. An embedder's query is over sooner."""
BATCH_URGENT_S = 2 * 3600
"""A batch whose deadline is this near goes before those of other tenants."""
REFUSAL_WAITS_S = 10
"""A request that is refused for lack of a device which could be rented counts as waiting for this long."""
