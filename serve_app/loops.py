"""Keeps one of a gateway's loops going, whatever a turn of it raises."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from cluster.errors import Refusal

logger = logging.getLogger(__name__)

_ASK_AGAIN_S = 0.25


async def forever(turn: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await turn()
        except (Refusal, TimeoutError) as error:
            logger.warning("The ledger did not answer: %r", error)
            await asyncio.sleep(_ASK_AGAIN_S)
        except Exception:
            logger.exception("A loop of the gateway failed, and starts again")
            await asyncio.sleep(1)
