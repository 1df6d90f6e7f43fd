"""One run of `slotbook join`, from its first dial until it is stopped, leaves or is refused."""

import asyncio
import logging
from collections import deque
from contextlib import suppress

from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.common.event_loop import within
from cluster.common.text import one_line
from cluster.host.agent import HostAgent
from cluster.host.dialling import WrongEndpoint, stay_joined
from cluster.host.folder import HostFolder, HostSettings, HostSummary
from cluster.host.summary import describe, describe_earnings
from cluster.protocol.earnings import HostStatement
from cluster.protocol.hosts import HostToken

logger = logging.getLogger(__name__)

_TICK_S = 0.25
_LAST_REPORT_S = 1
"""The tunnel has this long to send the last report, from which the cluster learns that the host has left."""
_LEAVE_WITHIN_S = 10
CLOSE_WITHIN_S = 15


class HostSession:
    def __init__(self, agent: HostAgent, folder: HostFolder, settings: HostSettings) -> None:
        self._agent, self._folder, self._settings = agent, folder, settings
        self._token = HostToken.parse(settings.token)
        known = folder.settings()
        self._has_joined = bool(known and (known.url, known.token) == (settings.url, settings.token))
        self._is_saved = False
        self._fault = f"Dialling {settings.url}."
        self._said_faults = deque[str](maxlen=8)
        """A cut may last for days, and its dials may fail in a few ways by turns."""
        self._summary = HostSummary()
        self._statement: HostStatement | None = None

    async def run(self) -> None:
        """Returns once the agent has stopped or left. If it raises or is cancelled, the engines end at once."""
        agent = self._agent
        agent.grant(self._folder.wishes())
        joined = stay_joined(self._settings.url, self._token, self._folder.machine(), agent, self._on_cut)
        dialling = asyncio.create_task(joined)
        try:
            while not (await self._step() and (agent.circumstances.is_stopping or self._is_leaving)):
                if (await asyncio.wait([dialling], timeout=_TICK_S))[0]:
                    dialling.result()
            if self._is_leaving:
                await self._leave(dialling)
        finally:
            dialling.cancel()
            await asyncio.gather(dialling, return_exceptions=True)
            with suppress(TimeoutError):  # The reaper kills what is left.
                await within(CLOSE_WITHIN_S, agent.close())

    @property
    def _is_leaving(self) -> bool:
        return self._agent.circumstances.offer.state == "leaving"

    @property
    def _is_connected(self) -> bool:
        return self._agent.circumstances.cut_at is None

    async def _step(self) -> bool:
        """Returns whether the host is empty."""
        agent, wishes = self._agent, self._folder.wishes()
        agent.grant(wishes)
        report = await agent.step()
        # A mistyped URL or token must not replace one that works.
        if not self._is_saved and (self._has_joined or agent.news):
            self._folder.remember(self._settings)
            self._is_saved = self._has_joined = True
        connection = f"Joined {self._settings.url} as {self._token.name}." if self._is_connected else self._fault
        lines = tuple(map(one_line, (connection, *describe(report, agent.circumstances, agent.news, utc_now()))))
        lines += tuple(describe_earnings(agent.statement))
        if (statement := agent.statement) and statement is not self._statement:
            self._statement = statement
            await asyncio.to_thread(self._folder.keep_statement, statement)
        if (summary := HostSummary(lines, wishes, agent.is_empty)) != self._summary:
            for line in lines:
                if line not in self._summary.lines and line not in self._said_faults:
                    logger.info("%s", line)
            if self._is_connected:
                self._said_faults.clear()
            elif connection not in self._said_faults:
                self._said_faults.append(connection)
            self._summary = summary
            await asyncio.to_thread(self._folder.publish, summary)
        return agent.is_empty

    def _on_cut(self, error: SlotbookError) -> None:
        if isinstance(error, WrongEndpoint) and not self._has_joined:
            raise error
        self._agent.note_cut()
        self._fault = one_line(f"{error} Dialling again.")

    async def _leave(self, dialling: asyncio.Task[None]) -> None:
        """The token is kept if the cluster cannot be told, so that the next start tries again."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_WITHIN_S):
                while not (self._is_connected or dialling.done()):
                    await asyncio.sleep(_TICK_S)
        if not (self._is_connected or dialling.done()):
            raise SlotbookError(
                "The devices are free, but the cluster could not be told that this host has left. Run `slotbook join` "
                f"later. Or remove {self._folder.path}, and "
                f"have the operator run `slotbook host remove {self._token.name}`."
            )
        await asyncio.wait([dialling], timeout=_LAST_REPORT_S)
        self._folder.forget()
        logger.info("This machine has left the cluster, and has forgotten its token.")
