"""Signing in and out. The secrets stay with the gateway, which passes on their hashes."""

from collections.abc import Iterator
from datetime import datetime

from cluster.common.errors import Unauthenticated
from cluster.common.ids import new_secret
from cluster.ledger.decisions import sign_ins
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import Event, SignedIn
from cluster.ledger.state import LedgerState
from cluster.ledger.writer import Decide
from cluster.protocol.callers import OPERATOR, WRONG_KEY, Caller, ChangeContext, Person, sha256


class SignInDesk(Desk):
    async def sign_in(self, key_sha256: str, cookie_sha256: str) -> Caller:
        if not (caller := self._callers().get(key_sha256)):
            raise Unauthenticated(*WRONG_KEY)
        boot = self._boot.id if caller is OPERATOR else None

        def decide(books: LedgerState, now: datetime) -> Iterator[Event]:
            new = SignedIn(sha256=cookie_sha256, key=caller.key, expires_at=now + sign_ins.LASTS, boot=boot)
            return sign_ins.begin(books, new, now)

        await self._change_sign_ins(caller, decide)
        return caller

    async def sign_in_person(self, issuer: str, person: Person, cookie_sha256: str) -> None:
        if not (oidc := self._config.oidc) or oidc.issuer != issuer:
            raise Unauthenticated("oidc_expired", "The identity provider was changed meanwhile. Begin again.")
        key = sign_ins.key_for(self._books, oidc, person, sha256(new_secret()))

        def decide(books: LedgerState, now: datetime) -> Iterator[Event]:
            yield from sign_ins.provide(books, key, now)
            new = SignedIn(sha256=cookie_sha256, key=key.key, expires_at=now + sign_ins.LASTS, groups=person.groups)
            yield from sign_ins.begin(books, new, now)

        await self._change(ChangeContext(Caller(key.key)), key.key, decide)

    async def sign_out(self, caller: Caller, cookie_sha256: str) -> None:
        await self._change_sign_ins(caller, lambda books, now: sign_ins.end(books, cookie_sha256))

    async def _change_sign_ins(self, caller: Caller, decide: Decide) -> None:
        await self._change(ChangeContext(caller), caller.key, decide)
