"""Signing in and out. The secrets stay with the gateway, which passes on their hashes."""

from collections.abc import Iterator
from datetime import datetime

from cluster.errors import Unauthenticated
from cluster.ledger.books import Books
from cluster.ledger.callers import OPERATOR, WRONG_KEY, Ask, Caller
from cluster.ledger.decisions import sign_ins
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import Event, SignedIn
from cluster.ledger.writer import Decide


class SignInDesk(Desk):
    async def sign_in(self, key_sha256: str, sha256: str) -> Caller:
        if not (caller := self._callers().get(key_sha256)):
            raise Unauthenticated(*WRONG_KEY)
        boot = self._boot.id if caller is OPERATOR else None

        def decide(books: Books, now: datetime) -> Iterator[Event]:
            new = SignedIn(sha256=sha256, key=caller.key, expires_at=now + sign_ins.LASTS, boot=boot)
            return sign_ins.begin(books, new, now)

        await self._change_sign_ins(caller, decide)
        return caller

    async def sign_out(self, caller: Caller, sha256: str) -> None:
        await self._change_sign_ins(caller, lambda books, now: sign_ins.end(books, sha256))

    async def _change_sign_ins(self, caller: Caller, decide: Decide) -> None:
        await self._change(Ask(caller), caller.key, decide)
