"""Keeps the store within its limits, in time and in space, and keeps its blocking calls off the event loop.

All gateways share the store. Each counts its own writes at once, and the others' when it next lists the store.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cluster.common.chunks import Json
from cluster.common.errors import Busy, Refusal
from cluster.common.units import GIB, format_duration
from cluster.config.schema import GatewayConfig
from serve_app.api.responses.inventory import StoredResponses
from serve_app.api.responses.store import RunKey, RunStore, store_failed
from serve_app.common.bodies import dump_in_parts
from serve_app.gateway.gateway import Gateway

T = TypeVar("T")

_BACKGROUND_BYTES_PER_TENANT = GIB
_SWEEP_EVERY_S = 60
_FILES_LISTED_PER_S = 500
"""A large store is listed less often, since every gateway lists all of it."""
_STORE_WITHIN_S = 5
_THREADS, _READS_PER_TENANT = 64, 16
_FRESH_PART = 1 / 24
"""A response may depend on one that is older by this part of their lifetime, and so can be continued that much less."""


class Retention:
    def __init__(self, gateway: Gateway, store: RunStore) -> None:
        self.store = store
        self.read_turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_READS_PER_TENANT))
        """One request may need thousands of files, so a tenant's reads of history get only some of the threads."""
        self._gateway = gateway
        self._inventory = StoredResponses()
        self._running: dict[RunKey, int] = {}
        """The bytes of each background run that is under way here, which must stay and may not be listed yet."""
        self._changes: list[Callable[[StoredResponses], None]] | None = None
        """What has changed since the listing that is under way began."""
        self._threads = ThreadPoolExecutor(_THREADS, "store")
        """The store has its own, since a bucket that hangs would otherwise starve the usage journal."""
        self._writes: set[asyncio.Task[None]] = set()
        gateway.run_housekeeping(self._sweep)

    async def call(self, method: Callable[..., T], *arguments: object) -> T:
        """Calls one of the store's methods, and turns its failure into a refusal."""
        try:
            return await asyncio.wrap_future(self._threads.submit(method, *arguments))
        except OSError as error:
            raise store_failed(error) from None

    def keep(self, key: RunKey, given: bytes, response: Json) -> asyncio.Future[None]:
        """Stores a Response that its client waits for, even if the client leaves.

        The answer is paid for, so it goes out even if it cannot be stored, and then with `store` set to false.
        """
        self._writes.add(write := asyncio.create_task(self._keep(key, given, response)))
        write.add_done_callback(self._writes.discard)
        return asyncio.shield(write)

    def begin_background_run(self, key: RunKey, size: int) -> None:
        """Refuses the run if its tenant already keeps as many background runs or bytes as it may."""
        sizes, most = self._inventory.background[key.owner], self._config.background_runs
        if len(sizes) >= most or sizes.total() + size > _BACKGROUND_BYTES_PER_TENANT:
            raise Busy(
                "too_many_background_runs",
                f"A tenant may keep {most} background runs, of 1 GiB in all. Delete some, or wait for them to expire.",
                headers={"x-should-retry": "false"},
            )
        self._running[key] = size
        self._change(lambda inventory: inventory.add(key, size, is_background=True))

    def end_background_run(self, key: RunKey, *, is_stored: bool) -> None:
        del self._running[key]
        if not is_stored:
            self._forget(key)

    async def delete(self, key: RunKey) -> None:
        await self.call(self.store.delete, key)
        self._forget(key)

    def terms(self) -> str:
        """Returns a sentence that tells a client why a response may be missing."""
        kept = "Responses are kept" if self._config.stored_responses else "Only background runs are kept here, and"
        return f"{kept} for at most {format_duration(self._config.keep_runs_for)}."

    def has_expired(self, key: RunKey) -> bool:
        return self._age(key) >= 1

    def is_fresh(self, key: RunKey) -> bool:
        """Says whether the response will last nearly as long as a new one, which may therefore depend on it."""
        return self._age(key) < _FRESH_PART and not self._inventory.is_near_eviction(key)

    @property
    def _config(self) -> GatewayConfig:
        return self._gateway.dispatcher.config

    def _age(self, key: RunKey) -> float:
        """Returns the part of the response's lifetime that has passed."""
        return (self._gateway.clock().timestamp() - key.created_at) / self._config.keep_runs_for.total_seconds()

    async def _keep(self, key: RunKey, given: bytes, response: Json) -> None:
        parts = dump_in_parts(response)
        try:
            async with asyncio.timeout(_STORE_WITHIN_S):
                await asyncio.gather(
                    self.call(self.store.keep_input, key, given),
                    self.call(lambda: self.store.publish(key, b"".join(parts))),
                )
        except (Refusal, TimeoutError) as error:
            if isinstance(error, TimeoutError):
                store_failed(TimeoutError(f"It took more than {_STORE_WITHIN_S} s."))
            response["store"] = False
            return self._discard(key)
        size = len(given) + sum(map(len, parts))
        self._change(lambda inventory: inventory.add(key, size, is_background=False))
        for victim in list(self._inventory.evict(self._config.stored_responses, self._config.stored_bytes)):
            self._discard(victim)
            response["store"] &= victim != key
        return None

    def _discard(self, key: RunKey) -> None:
        """Deletes a response without waiting. If that fails, a later sweep finds it again."""
        self._forget(key)
        self._threads.submit(self.store.delete, key)

    def _change(self, change: Callable[[StoredResponses], None]) -> None:
        change(self._inventory)
        if self._changes is not None:
            self._changes.append(change)

    def _forget(self, key: RunKey) -> None:
        self._change(lambda inventory: inventory.remove(key))

    async def _sweep(self) -> None:
        """Counts the store afresh, and deletes what has expired or is past a limit."""
        while not self._gateway.is_ready:
            await asyncio.sleep(0.1)
        self._changes = []
        try:
            inventory, unwanted, files = await self.call(self._list, dict(self._running))
            for change in self._changes:
                change(inventory)
        finally:
            self._changes = None
        self._inventory = inventory
        for key in unwanted:
            await self.delete(key)
        every_s = min(_SWEEP_EVERY_S, self._config.keep_runs_for.total_seconds())
        await asyncio.sleep(max(every_s, files / _FILES_LISTED_PER_S))

    def _list(self, running: dict[RunKey, int]) -> tuple[StoredResponses, list[RunKey], int]:
        """Returns what is to stay, what is to go, and the number of files. It runs in a thread."""
        files, sizes = list(self.store.files()), Counter[RunKey]()
        for file in files:
            sizes[file.key] += file.size
        background = {file.key for file in files if file.kind == "request"} | running.keys()
        ended = {file.key for file in files if file.kind == "result"}
        inventory, unwanted = StoredResponses(), []
        for key, size in sorted((sizes | Counter(running)).items()):  # An id begins with its time.
            if self.has_expired(key) and key not in running:
                unwanted.append(key)
            elif key in background or key in ended:  # Any other is being written, and may be a background run.
                inventory.add(key, size, is_background=key in background)
        unwanted += inventory.evict(self._config.stored_responses, self._config.stored_bytes)
        return inventory, unwanted, len(files)
