"""The requests that are refused for a while because engines crashed each time that they ran."""

from collections import OrderedDict

_LISTED_S = 600
_MOST_LISTED = 10_000


class PoisonList(OrderedDict[bytes, float]):
    """Maps a request's digest to the time until which it is refused. Its client would send it again and again."""

    def add(self, identity: bytes, now_s: float) -> None:
        self[identity] = now_s + _LISTED_S
        if len(self) > _MOST_LISTED:
            self.popitem(last=False)

    def includes(self, identity: bytes, now_s: float) -> bool:
        while self and next(iter(self.values())) <= now_s:
            self.popitem(last=False)
        return identity in self
