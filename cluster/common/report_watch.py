"""Lets the driver wait until an actor has something new to report, so that it need not keep polling."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

_LOOK_EVERY_S = 0.2

Report = TypeVar("Report")


class ReportWatch(Generic[Report]):
    def __init__(self) -> None:
        self.reported: Report | None = None
        self._look_now = asyncio.Event()

    async def until_changed(
        self, look: Callable[[], Awaitable[Report]], differs: Callable[[Report, Report], bool]
    ) -> None:
        """Returns once what `look` finds `differs` from what was last `reported`.

        A later call ends this one, so that those of drivers which are gone do not pile up.
        """
        self._look_now = look_now = asyncio.Event()
        while look_now is self._look_now and self.reported is not None:
            look_now.clear()
            if differs(await look(), self.reported):
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY_S):
                    await look_now.wait()

    def look_now(self) -> None:
        """Call this after an operator's command, whose reply waits only for the driver's next two rounds."""
        self._look_now.set()
