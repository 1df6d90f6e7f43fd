"""Keeps a bug in scheduling from spreading beyond the requests that met it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cluster.common.errors import Refusal

logger = logging.getLogger(__name__)


def scheduling_failed() -> Refusal:
    return Refusal("internal_error", "Slotbook failed to schedule this request. The gateway's log has the cause.")


@contextmanager
def isolated(end: Callable[[Refusal], None]) -> Iterator[None]:
    """Logs an exception and calls `end` instead of passing it on.

    Whoever runs the scheduler does so for everyone, so the exception would otherwise reach another request or a loop.
    `end` releases nothing: a request that is ended gives back its own slots and holds, as after any refusal.
    """
    try:
        yield
    except Exception:
        logger.exception("Scheduling failed")
        try:
            end(scheduling_failed())
        except Exception:
            logger.exception("What failed to be scheduled could not be ended")
