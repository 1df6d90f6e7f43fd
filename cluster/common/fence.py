"""Keeps a driver that has been superseded from acting. Each driver has a term, higher than any before it."""

import time
from contextlib import suppress
from operator import attrgetter
from typing import Any

from cluster.common import files
from cluster.common.errors import Superseded
from cluster.common.paths import Paths


class Fenced:
    """An actor that drivers call through `obey`. The term is on its node's disk too, so a restart forgets nothing."""

    def __init__(self, paths: Paths) -> None:
        self._term_file = paths.run / "term"
        self._term = 0
        with suppress(FileNotFoundError):
            self._term = int(self._term_file.read_bytes())

    async def obey(self, term: int, method: str, *arguments: object, **keywords: object) -> Any:
        if term < self._term:
            raise Superseded("superseded", "A newer driver has taken over.")
        if term > self._term:
            self._enter_term(term)
        return await attrgetter(method)(self)(*arguments, **keywords)

    def _begin_term(self) -> int:
        """By the clock, since a node may remember the term of a deployment that was removed while it was away."""
        self._enter_term(max(self._term + 1, time.time_ns()))
        return self._term

    def _enter_term(self, term: int) -> None:
        self._term = term
        with suppress(OSError):  # on a full disk, memory must do
            files.replace(self._term_file, b"%d" % term)
