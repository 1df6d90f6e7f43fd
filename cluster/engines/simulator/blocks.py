"""Paged KV memory, whose full blocks stay findable by their hashes until the memory is needed for something else."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

BLOCK_SIZE = 16
"""A block holds this many tokens, as it does by default in vLLM on a GPU."""


def hash_tokens(token_ids: Iterable[int], cache_salt: Hashable = None, block_size: int = BLOCK_SIZE) -> Iterator[int]:
    """Yields a hash for each full block, which depends on the salt and on every token up to the block's end."""
    chain = hash((cache_salt,))
    for block in zip(*[iter(token_ids)] * block_size, strict=False):
        chain = hash((chain, block))
        yield chain


def hash_parts(
    parts: Iterable[tuple[Hashable, int]], cache_salt: Hashable = None, block_size: int = BLOCK_SIZE
) -> list[int]:
    """Does what `hash_tokens` does for a text that is known only as parts, each with a name and a count of tokens.

    Parts with the same name begin with the same tokens.
    """
    hashes: list[int] = []
    chain, end = hash((cache_salt,)), 0
    for name, tokens in parts:
        chain, end = hash((chain, end, name)), end + tokens
        hashes += [hash((chain, index)) for index in range(len(hashes), end // block_size)]
    return hashes


@dataclass(eq=False, slots=True)
class Block:
    users: int = 1
    hash: int | None = None
    """It gets one when it is full."""


class BlockPool:
    """Hands out empty blocks first, and then evicts the cached blocks that have been unused for longest."""

    def __init__(self, total: int) -> None:
        self.total = self.free = total
        self._unused: OrderedDict[Block, None] = OrderedDict()
        # Sequences that computed the same tokens each keep their own copy.
        self._cached: dict[int, list[Block]] = {}

    def find(self, hashes: Iterable[int]) -> list[Block]:
        """Returns the cached blocks, up to the first that is missing."""
        found = []
        for block_hash in hashes:
            if not (copies := self._cached.get(block_hash)):
                break
            found.append(copies[0])
        return found

    def share(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if not block.users:
                del self._unused[block]
                self.free -= 1
            block.users += 1

    def take(self, count: int) -> list[Block]:
        """Returns new blocks. The caller has checked that so many are free."""
        self.free -= count
        self.forget_unused(keep=self.free)
        return [Block() for _ in range(count)]

    def forget_unused(self, keep: int = 0) -> None:
        """Drops cached blocks that no sequence uses, the longest unused first."""
        while len(self._unused) > keep:
            evicted, _ = self._unused.popitem(last=False)
            assert evicted.hash is not None
            self._cached[evicted.hash].remove(evicted)
            if not self._cached[evicted.hash]:
                del self._cached[evicted.hash]

    def cache(self, block: Block, block_hash: int) -> None:
        block.hash = block_hash
        self._cached.setdefault(block_hash, []).append(block)

    def release(self, blocks: Sequence[Block]) -> None:
        """Frees a sequence's blocks from its end, so that its beginning, which others may share, is evicted last."""
        for block in reversed(blocks):
            block.users -= 1
            if not block.users:
                self.free += 1
                if block.hash is not None:
                    self._unused[block] = None
