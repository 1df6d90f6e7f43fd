"""Counts the tokens in a prompt's text with its model's own tokenizer, if Slotbook has fetched one.

Each tokenizer runs in a process of its own. A thread would not do: loading one holds the GIL, and so stalls every
stream, for a tenth of a second or more. A text is counted in pieces, so that tenants take turns, and so that only the
new pieces of a growing conversation cost anything.
"""

import asyncio
import hashlib
import logging
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from cluster.common.errors import NotFound, Refusal
from cluster.common.event_loop import within
from cluster.common.units import MIB
from cluster.protocol.snapshot import Replica, Route
from serve_app.peers.client import PeerClient

logger = logging.getLogger(__name__)

_PIECE_BYTES = 8192
"""A piece takes a few milliseconds, and the word that is cut at its end adds about one token in two thousand."""
_COUNT_WITHIN_S = 0.25
"""The wait counts toward the time to the first token, so what has not been counted by then is estimated."""
_BILL_WITHIN_S = 5
"""The end of an untrusted host's answer waits this long for its count, and is otherwise billed by an estimate."""
_LONGEST_BODY_BYTES = 4 * MIB
_MOST_PIECES = 32_768
"""A tokenizer remembers the counts of this many pieces, which is 256 MiB of text in about 5 MB."""
_MOST_TOKENIZERS = 8
"""Each may take a few hundred megabytes. Prompts for further models are estimated."""
_ANSWER_WITHIN_S = _RETRY_AFTER_S = 30
_WORKER = Path(__file__).with_name("tokenizer_worker.py")


class TokenizerProcess:
    """Keeps one worker running, and passes it one piece at a time."""

    def __init__(self, read_definition: Callable[[], Awaitable[bytes]]) -> None:
        self.is_ready = self._has_failed = False
        self._waiting: asyncio.Queue[tuple[bytes, asyncio.Future[int]]] = asyncio.Queue()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Each tenant has one piece waiting at a time."""
        self._counts: OrderedDict[bytes, int] = OrderedDict()
        self.task = asyncio.create_task(self._run_forever(read_definition))

    async def count(self, text: bytes, salt: str) -> tuple[int, float]:
        """Returns the tokens that were counted in time, and the share of the text that they are in.

        The tenant's `salt` keeps it from learning by the speed of this what another has sent.
        """
        tokens = counted_bytes = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(_COUNT_WITHIN_S):
                while self.is_ready and (piece := text[counted_bytes : counted_bytes + _PIECE_BYTES]):
                    tokens += await self._count_piece(piece, salt)
                    counted_bytes += len(piece)
        return tokens, counted_bytes / len(text)

    async def count_body(self, body: bytes, salt: str) -> int:
        """Returns the tokens of the input in a request's body, or 0 if they cannot be counted in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_BILL_WITHIN_S):
                if not self._has_failed and len(body) <= _LONGEST_BODY_BYTES:
                    return await self._ask(b"%d body\n%b" % (len(body), body), salt)
        return 0

    async def _ask(self, message: bytes, salt: str) -> int:
        async with self._turns[salt]:
            answer: asyncio.Future[int] = asyncio.get_running_loop().create_future()
            self._waiting.put_nowait((message, answer))
            return await answer

    async def _count_piece(self, piece: bytes, salt: str) -> int:
        key = hashlib.sha256(salt.encode() + piece).digest()[:16]
        if (tokens := self._counts.get(key)) is None:
            self._counts[key] = tokens = await self._ask(_framed(piece), salt)
        elif not key[0] % 16:
            await asyncio.sleep(0)  # Even a text that is all known must let other requests run now and then.
        if key in self._counts:
            self._counts.move_to_end(key)
        if len(self._counts) > _MOST_PIECES:
            self._counts.popitem(last=False)
        return tokens

    async def _run_forever(self, read_definition: Callable[[], Awaitable[bytes]]) -> None:
        while True:
            try:
                await self._run(read_definition)
            except (OSError, ValueError, RuntimeError, Refusal) as error:
                logger.warning("A tokenizer failed, so its model's prompts are estimated for now: %r", error)
            self._has_failed = True
            await asyncio.sleep(_RETRY_AFTER_S)

    async def _run(self, read_definition: Callable[[], Awaitable[bytes]]) -> None:
        pipe, silence = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL  # A panic's message may quote a prompt.
        worker = await asyncio.create_subprocess_exec(
            sys.executable, "-P", _WORKER, stdin=pipe, stdout=pipe, stderr=silence
        )

        async def ask(message: bytes) -> int:
            assert worker.stdin and worker.stdout
            worker.stdin.write(message)
            if not (line := await within(_ANSWER_WITHIN_S, worker.stdout.readline())):
                raise ChildProcessError("Its process ended.")
            return int(line)

        try:
            await ask(_framed(await read_definition()))
            self.is_ready, self._has_failed = True, False
            while True:
                message, answer = await self._waiting.get()
                tokens = 0 if answer.cancelled() else await ask(message)
                if not answer.cancelled():
                    answer.set_result(tokens)
        finally:
            self.is_ready = False
            with suppress(ProcessLookupError):
                worker.kill()
            await worker.wait()


def _framed(message: bytes) -> bytes:
    return b"%d\n%b" % (len(message), message)


class TokenizerPool:
    """Runs the tokenizers of this node's engines, and those of other nodes' once a request here needs them."""

    def __init__(self, peers: PeerClient) -> None:
        self._peers = peers
        self._nodes_by_path: dict[str, set[str | None]] = {}
        self._running: dict[str, TokenizerProcess] = {}

    def update(self, routes: Mapping[str, Route]) -> None:
        self._nodes_by_path = {}
        for replica in (replica for route in routes.values() for replica in route.replicas):
            if replica.tokenizer:
                self._nodes_by_path.setdefault(replica.tokenizer, set()).add(replica.tokenizer_node or replica.node)
        for path in self._running.keys() - self._nodes_by_path.keys():
            self._running.pop(path).task.cancel()
        for path in filter(self._is_local, self._nodes_by_path):
            self._start(path)

    async def count(self, route: Route, text: bytes, salt: str) -> tuple[int, float]:
        """Does what `TokenizerProcess.count` does. It counts nothing if no tokenizer of the model is ready."""
        paths = [replica.tokenizer for replica in route.replicas if replica.tokenizer]
        tokenizer = next(filter(None, map(self._running.get, paths)), None) or (paths and self._start(paths[0]))
        return await tokenizer.count(text, salt) if tokenizer else (0, 0)

    async def count_body(self, replica: Replica, salt: str, body: bytes) -> int:
        """Does what `TokenizerProcess.count_body` does, with the cluster's own tokenizer for a host's replica."""
        tokenizer = self._start(replica.tokenizer) if replica.tokenizer else None
        return await tokenizer.count_body(body, salt) if tokenizer else 0

    async def read_own(self, path: bytes) -> bytes:
        """Returns the tokenizer.json of an engine on this node. Other gateways call this too."""
        if not self._is_local(name := path.decode()):
            raise NotFound("tokenizer_not_found", "No engine on this node has that tokenizer.")
        return await asyncio.to_thread(Path(name).read_bytes)

    async def close(self) -> None:
        tasks = [tokenizer.task for tokenizer in self._running.values()]
        self.update({})
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, path: str) -> TokenizerProcess | None:
        if path not in self._running and path in self._nodes_by_path and len(self._running) < _MOST_TOKENIZERS:
            self._running[path] = TokenizerProcess(partial(self._read, path))
        return self._running.get(path)

    def _is_local(self, path: str) -> bool:
        node = self._peers.directory.node
        return path in self._nodes_by_path and (not node or node in self._nodes_by_path[path])

    async def _read(self, path: str) -> bytes:
        holders = (peer for peer in self._peers.directory.live_peers if peer.node in self._nodes_by_path[path])
        if not self._is_local(path) and (peer := next(holders, None)):
            return await self._peers.call(peer, "tokenizer", path.encode(), _ANSWER_WITHIN_S)
        return await self.read_own(path.encode())
