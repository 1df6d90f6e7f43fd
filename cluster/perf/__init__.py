"""The step model says how long an engine's steps take, and so what can be promised of it. It is pure.

`step_model.py` fits the model to a profile. `seat_capacity.py` asks it which seats can be sold, and the gateway's
scheduler asks it which requests may start and which must be preempted.
"""
