"""Keeps a driver that has been superseded from acting, by means of a fencing token.

Each driver has a term, which is higher than that of any driver before it, and sends it with every actor call. Ray's own
calls take no term, so a driver checks its term just before it removes an actor or scales the gateways. If it is paused
in that instant, the new driver undoes what it does.
"""

import pickle
import time
from contextlib import suppress
from operator import attrgetter
from typing import Any

from cluster.common import files
from cluster.common.build import BUILD, encode
from cluster.common.errors import Superseded
from cluster.common.paths import Paths


class Fenced:
    """The base of actors that refuse calls from old drivers.

    The highest term seen is also saved on the actor's node, so that a restart does not forget it.
    """

    def __init__(self, paths: Paths) -> None:
        self._term_file = paths.run / "term"
        self._term = 0
        with suppress(FileNotFoundError):
            self._term = int(self._term_file.read_bytes())

    async def receive(self, sender: str, is_for_any_build: bool, call: bytes) -> bytes | None:
        """Carries out an encoded call. Processes of every build call this, so its name and arguments must stay.

        It returns None, and does nothing, if the call must be encoded for any build.
        """
        if sender != BUILD and not is_for_any_build:
            return None
        term, method, arguments, keywords = pickle.loads(call)
        return encode(await self.call_fenced(term, method, *arguments, **keywords), for_any_build=sender != BUILD)

    async def build(self) -> str:
        return BUILD

    async def call_fenced(self, term: int | None, method: str, *arguments: object, **keywords: object) -> Any:
        """Calls `method`, which may be a dotted name, unless a driver with a higher term has called before.

        A caller that is no driver has no term, and is never refused.
        """
        if term is not None and term != self._term:
            if term < self._term:
                raise Superseded("superseded", "A newer driver has taken over.")
            self._save_term(term)
        return await attrgetter(method)(self)(*arguments, **keywords)

    def _begin_term(self) -> int:
        """Issues a term to a new driver.

        It is taken from the clock rather than counted, because a node may remember the term of a deployment that was
        removed while the node was away.
        """
        self._save_term(max(self._term + 1, time.time_ns()))
        return self._term

    def _save_term(self, term: int) -> None:
        self._term = term
        with suppress(OSError):  # On a full disk the term is kept in memory only.
            files.replace(self._term_file, b"%d" % term)
