"""Reads busy streams a few tokens at a time. A token's cost is mostly that of its own read and write."""

import asyncio

import aiohttp


class ReadBatcher:
    def __init__(self) -> None:
        self._paused: list[asyncio.Transport] = []

    def pause(self, answer: aiohttp.ClientResponse, at_most_s: float) -> None:
        transport = answer.connection and answer.connection.transport
        if transport and transport.is_reading():  # else aiohttp has paused it, for a client that reads slowly
            if not self._paused:
                asyncio.get_running_loop().call_later(at_most_s, self._resume)
            transport.pause_reading()
            self._paused.append(transport)

    def _resume(self) -> None:
        paused, self._paused = self._paused, []
        for transport in paused:
            if not transport.is_closing():
                transport.resume_reading()
