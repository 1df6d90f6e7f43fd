"""Nodes that the operator empties until further notice. Their bookings are moved by `rescue`."""

from collections.abc import Iterator

from cluster.errors import NotFound
from cluster.ledger.books import Books
from cluster.ledger.records import DrainBegun, DrainUndone, Event


def drain(books: Books, node: str) -> Iterator[Event]:
    if not _is_drained(books, node):
        yield DrainBegun(node=node)


def undo(books: Books, node: str) -> Iterator[Event]:
    if _is_drained(books, node):
        yield DrainUndone(node=node)


def no_such_node(node: str) -> NotFound:
    return NotFound("node_not_found", f"There is no node {node[:128]!r}. `slotbook status` lists them.")


def _is_drained(books: Books, node: str) -> bool:
    if node not in books.drains and not books.devices_of(node):
        raise no_such_node(node)
    return node in books.drains
