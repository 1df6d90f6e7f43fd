"""An event loop on virtual time, whose tasks belong to processes that can be paused and killed."""

import asyncio
import heapq
import itertools
from contextvars import Context, ContextVar

PROCESS = ContextVar("process", default=None)

_MOST_TURNS_IN_AN_INSTANT = 100_000


class Broken(AssertionError):
    """A promise was not kept."""


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


def now_s():
    return asyncio.get_running_loop().time()


async def pause(duration_s):
    """Sleeps for exactly this long. The simulation stretches the product's short sleeps, but not these."""
    loop = asyncio.get_running_loop()
    over = loop.create_future()
    loop.call_later(duration_s, lambda: over.done() or over.set_result(None))
    await over


def later(delay_s, callback, *arguments):
    """Schedules a callback outside every process, so that it runs whichever of them dies."""
    asyncio.get_running_loop().call_later(delay_s, callback, *arguments, context=Context())


class Process:
    """A process that is killed never runs again, not even its `finally` blocks."""

    def __init__(self, node, name=None):
        self.node, self.name = node, name
        self.is_dead = self.is_paused = False
        self.parked = []
        self.on_death = {}
        self._context = Context()
        self._context.run(PROCESS.set, self)

    def call(self, function, *arguments):
        return self._context.copy().run(function, *arguments)

    def spawn(self, coroutine):
        return self.call(asyncio.create_task, coroutine)

    def kill(self):
        self.is_dead = self.is_paused = True
        while self.on_death:
            self.on_death.popitem()[1]()

    def resume(self):
        if not self.is_dead:
            self.is_paused = False
            asyncio.get_running_loop()._ready.extend(self.parked)
            self.parked.clear()


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.errors = []
        self._now_s, self._turns = 0.0, 0
        self._timers, self._order = [], itertools.count()
        self._tasks = {}
        """Tasks are held here, or the garbage collector would run a dead process's `finally` blocks at any time."""
        self._with_parked = {}
        self._is_over = False

    def time(self):
        return self._now_s

    def call_at(self, when, callback, *arguments, context=None):
        timer = asyncio.TimerHandle(when, callback, arguments, self, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def create_task(self, coroutine, **keywords):
        task = super().create_task(coroutine, **keywords)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context):
        if "future" not in context:  # The garbage collector reports unread errors, and at no set time.
            self.errors.append(context.get("exception") or Broken(context["message"]))

    def shut_down(self):
        """Cancels every task. Those of dead processes are allowed to run again for that."""
        self._is_over = True
        self._ready.extend(handle for process in self._with_parked for handle in process.parked)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self.call_soon(self.stop)
            self.run_forever()
        self.run_until_complete(self.shutdown_asyncgens())
        self.close()

    def _run_once(self):
        self._turns += 1
        require(self._turns < _MOST_TURNS_IN_AN_INSTANT, "something spins without letting time pass")
        if not self._ready:
            when, _, timer = heapq.heappop(self._timers)
            if when > self._now_s:
                self._now_s, self._turns = when, 0
            self._ready.append(timer)
        for _ in range(len(self._ready)):
            if (handle := self._ready.popleft())._cancelled:
                continue
            if (process := handle._context.get(PROCESS)) and process.is_paused and not self._is_over:
                process.parked.append(handle)
                self._with_parked[process] = None
            else:
                handle._run()

    def _write_to_self(self):
        """There is no other thread to be woken by."""
