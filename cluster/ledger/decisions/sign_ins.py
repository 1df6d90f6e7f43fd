"""Sign-ins. Each acts as one key, for a while, and only while that key works."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from cluster.ledger.books import Books
from cluster.ledger.callers import Caller, SignIn
from cluster.ledger.records import Event, SignedIn, SignedOut

LASTS = timedelta(hours=12)
MOST_FOR_A_KEY = 100


def begin(books: Books, new: SignedIn, now: datetime) -> Iterator[Event]:
    """Past the bound the oldest ends, since most are in browsers that were closed long ago."""
    others = [other for other in books.sign_ins.values() if other.key == new.key and other.expires_at > now]
    for oldest in sorted(others, key=lambda other: other.expires_at, reverse=True)[MOST_FOR_A_KEY - 1 :]:
        yield from end(books, oldest.sha256)
    yield new


def end(books: Books, sha256: str) -> Iterator[Event]:
    if sign_in := books.sign_ins.get(sha256):
        yield SignedOut(sha256=sha256, key=sign_in.key)


def standing(books: Books, callers: Mapping[str, Caller], boot: str) -> dict[str, SignIn]:
    """By the SHA-256 of the cookie."""
    by_id = {caller.key: caller for caller in callers.values()}
    return {
        one.sha256: SignIn(by_id[one.key], one.expires_at)
        for one in books.sign_ins.values()
        if one.key in by_id and one.boot in (None, boot)
    }
