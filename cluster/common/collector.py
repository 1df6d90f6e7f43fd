"""Python's garbage collector, in the processes where its pauses would be felt."""

import gc

_NEW_OBJECTS = 200_000


def collect_rarely() -> None:
    """A step makes many objects that die with the next. By default they set off a look at every booking each time."""
    gc.set_threshold(_NEW_OBJECTS)


def freeze_loaded_objects() -> None:
    """Keeps the modules and the application out of every later collection, which would stall streams to scan them."""
    gc.collect()
    gc.freeze()
