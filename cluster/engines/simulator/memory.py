"""The simulator's memory on simulated GPUs, and the routes of vLLM's sleep mode, which give most of it back."""

import argparse
import asyncio

from aiohttp import web

from cluster.common.units import GIB
from cluster.devices.simulated import take_memory
from cluster.engines.simulator.stepper import Stepper


class GpuMemory:
    """As in vLLM, a sleeping engine stays healthy, and a request that it is sent waits until it wakes."""

    def __init__(self, options: argparse.Namespace, stepper: Stepper) -> None:
        self._options = options
        self._stepper = stepper

    def routes(self) -> list[web.RouteDef]:
        if not self._options.enable_sleep_mode:
            return []
        return [web.post("/sleep", self._sleep), web.post("/wake_up", self._wake), web.get("/is_sleeping", self._state)]

    def take(self, gib: float) -> None:
        for folder in self._options.memory_folder:
            take_memory(folder, int(gib * GIB), leak=self._options.leak)

    async def _sleep(self, request: web.Request) -> web.Response:
        self._stepper.sleep()
        await asyncio.sleep(self._options.sleep_s)
        self.take(min(self._options.asleep_gib, self._options.memory_gib))
        return web.json_response({"status": "sleeping", "level": 1})

    async def _wake(self, request: web.Request) -> web.Response:
        self.take(self._options.memory_gib)
        await asyncio.sleep(self._options.wake_s)
        self._stepper.wake()
        return web.json_response({"status": "awake", "tags": None})

    async def _state(self, request: web.Request) -> web.Response:
        return web.json_response({"is_sleeping": self._stepper.is_sleeping})
