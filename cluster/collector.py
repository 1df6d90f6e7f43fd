"""Python's garbage collector, in the processes that hold the whole cluster's state."""

import gc

_NEW_OBJECTS = 200_000


def collect_rarely() -> None:
    """A step makes many objects that die with the next. By default they set off a look at every booking each time."""
    gc.set_threshold(_NEW_OBJECTS)
