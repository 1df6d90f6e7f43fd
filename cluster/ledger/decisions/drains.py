"""Nodes that the operator empties until further notice. Their bookings are moved by `rescue`."""

from collections.abc import Iterator

from cluster.errors import NotFound
from cluster.ledger.books import Books
from cluster.ledger.records import DrainBegun, DrainUndone, Event


def drain(books: Books, node: str) -> Iterator[Event]:
    require_node(books, node)
    if node not in books.drains:
        yield DrainBegun(node=node)


def undo(books: Books, node: str) -> Iterator[Event]:
    if node in books.drains:
        yield DrainUndone(node=node)
    else:
        require_node(books, node)


def require_node(books: Books, node: str) -> None:
    if not books.devices_of(node):
        raise NotFound("node_not_found", f"There is no node {node[:128]!r}. `slotbook status` lists them.")
