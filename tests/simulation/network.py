"""The simulated network. Actor calls are delayed, dropped and repeated, while connections keep order or break."""

import asyncio
from collections import Counter, deque
from copy import copy
from functools import partial

from cluster.common.errors import Refusal, Unavailable
from tests.simulation.loop import PROCESS, later, require

_GIVES_UP_WITHIN_S = 12


class Network:
    def __init__(self, rng):
        self.rng = rng
        self.mishaps = Counter()
        self.mishap_rate = 0
        """Each actor call meets each kind of mishap with this probability."""
        self._cuts = Counter()
        self._held = []
        self._terms = Counter()
        """This is the highest driver term that each actor has seen, across its restarts."""

    def reaches(self, one, other):
        return not self._cuts[frozenset((one, other))]

    def cut(self, node, others):
        self._cuts.update(frozenset((node, other)) for other in others)

    def mend(self, node, others):
        self._cuts.subtract(frozenset((node, other)) for other in others)
        held, self._held = self._held, []
        for message in held:
            later(self.rng.random(), self._arrive, *message)

    def send(self, source, target, deliver, delay_s=0):
        later(delay_s + self.rng.uniform(0.0005, 0.01), self._arrive, source, target, deliver)

    async def call(self, find, method, arguments, keywords):
        """`find` gives the actor's process and the actor, as they are when the call arrives."""
        outcome, here, there = asyncio.get_running_loop().create_future(), PROCESS.get().node, find()[0].node

        def answer(value, error=None):
            if not outcome.done():
                outcome.set_exception(error) if error else outcome.set_result(value)

        def fail(within_s=_GIVES_UP_WITHIN_S):
            later(within_s * self.rng.random() ** 3, answer, None, Unavailable("restarting", "It does not answer."))

        def reply(value, error):
            if self._happens("answer dropped"):
                return fail()
            return self.send(there, here, partial(answer, value, error), self._delay_s())

        def arrive(reply):
            process, actor = find()
            if process.is_dead:
                return fail(1)
            process.on_death[run := object()] = fail
            task = process.spawn(self._run(actor, method, arguments, keywords, reply))
            return task.add_done_callback(lambda task: ended(task, process, run))

        def ended(task, process, run):
            process.on_death.pop(run, None)
            task.cancelled() or task.result()

        if self._happens("call dropped") or (not self.reaches(here, there) and self.rng.random() < 0.5):
            fail()
        else:
            self.send(here, there, partial(arrive, reply), self._delay_s())
            if self._happens("call repeated"):
                self.send(here, there, partial(arrive, lambda value, error: None), self._lateness_s())
        return await outcome

    async def _run(self, actor, method, arguments, keywords, reply):
        role = PROCESS.get().node, type(actor), getattr(actor, "device", None)
        term, newest = arguments[0] if method == "call_fenced" else None, self._terms[role]
        self._terms[role] = max(newest, term or 0)
        try:
            answer = await getattr(actor, method)(*map(copy, arguments), **keywords)
        except Refusal as refusal:
            return reply(None, refusal)
        require(term is None or term >= newest, f"two drivers: {role} obeyed the old one after the new")
        return reply(answer, None)

    def _arrive(self, source, target, deliver):
        deliver() if self.reaches(source, target) else self._held.append((source, target, deliver))

    def _happens(self, mishap):
        if happens := self.rng.random() < self.mishap_rate:
            self.mishaps[mishap] += 1
        return happens

    def _delay_s(self):
        return self._lateness_s() if self._happens("message delayed") else 0

    def _lateness_s(self):
        return 20 * self.rng.random() ** 4


class Remote:
    """Stands in for an actor's handle."""

    def __init__(self, network, find, term=None, *path):
        self._network, self._find, self._term, self._path = network, find, term, path

    def __getattr__(self, name):
        return Remote(self._network, self._find, self._term, *self._path, name)

    def __call__(self, *arguments, **keywords):
        method = ".".join(self._path)
        if self._term is not None or "." in method:
            method, arguments = "call_fenced", (self._term, method, *arguments)
        return self._network.call(self._find, method, arguments, keywords)


class End:
    """One end of a connection. It reads None once the other end has closed, or is known to have gone."""

    def __init__(self, network, process):
        self.process, self.other = process, None
        self.on_close = lambda: None
        self._network = network
        self._sent, self._arrived = deque(), asyncio.Queue()
        self._is_closed = self._has_ended = False
        process.on_death[self] = self._die

    @classmethod
    def pair(cls, network, one, other):
        ends = cls(network, one), cls(network, other)
        ends[0].other, ends[1].other = ends[::-1]
        return ends

    def write(self, item):
        if not self._is_closed:
            self._sent.append(item)
            self._network.send(self.process.node, self.other.process.node, self._deliver_oldest)

    async def read(self):
        if (item := await self._arrived.get()) is None:
            self._arrived.put_nowait(None)
        return item

    def close(self):
        self.write(None)
        self._is_closed = True
        self.process.on_death.pop(self, None)
        self._take(None)

    def _die(self):
        self.write(None)
        self._is_closed = True

    def _deliver_oldest(self):
        self.other._take(self._sent.popleft())

    def _take(self, item):
        if not self._has_ended:
            self._has_ended = item is None
            self._arrived.put_nowait(item)
            if item is None:
                self.on_close()
