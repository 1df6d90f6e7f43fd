"""The files in a host's state directory, through which the owner's commands reach `join` without any port."""

import fcntl
import json
import os
import secrets
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.common.units import GIB
from cluster.protocol.earnings import HostStatement
from cluster.protocol.hours import Hours

Wish = Literal["pause", "leave", "now"]
"""With `now`, a pause or a departure does not wait for bookings."""


@dataclass(frozen=True)
class HostSettings:
    """What `join` was last started with. Its fields' names are those in the file."""

    url: str
    token: str = field(repr=False)
    simulate: int = 0
    devices: tuple[str, ...] | None = None
    hours: Hours | None = None
    allows: tuple[str, ...] = ()
    disk_bytes: int = 200 * GIB


@dataclass(frozen=True)
class HostSummary:
    """What a running `join` says of itself to its owner."""

    lines: tuple[str, ...] = ()
    wishes: frozenset[Wish] = frozenset()
    """It has seen these."""
    is_empty: bool = False
    """Nothing runs, and no booking is waited for."""


_SETTINGS, _SUMMARY = TypeAdapter(HostSettings), TypeAdapter(HostSummary)


class HostFolder:
    """A wish is a file that only has to exist, so one that root made works for any user, and lasts over a restart."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings, self._summary, self._machine = path / "host.json", path / "summary.json", path / "machine"

    def settings(self) -> HostSettings | None:
        try:
            return _SETTINGS.validate_json(self._settings.read_text("utf-8-sig", "replace"))
        except FileNotFoundError:
            return None
        except ValidationError:
            raise SlotbookError(f"{self._settings} is damaged. Remove it, and join with the URL and token.") from None

    def remember(self, settings: HostSettings) -> None:
        files.replace(self._settings, _SETTINGS.dump_json(settings, indent=2))

    def forget(self) -> None:
        self._settings.unlink(missing_ok=True)
        self.wish(set())

    def machine(self) -> str:
        """Returns the secret that tells this machine from another with the same token."""
        with suppress(FileNotFoundError):
            if len(secret := self._machine.read_bytes().strip()) == 64 and secret.isalnum():
                return secret.decode()
        files.replace(self._machine, (made := secrets.token_hex(32)).encode())
        return made

    def wishes(self) -> frozenset[Wish]:
        return frozenset(wish for wish in get_args(Wish) if (self.path / wish).exists())

    def wish(self, wishes: Set[Wish]) -> None:
        """Adds before it removes, so that `join` never sees the machine back on offer in between."""
        for wish in sorted(wishes):
            (self.path / wish).touch()
        for wish in self.wishes() - wishes:
            (self.path / wish).unlink(missing_ok=True)

    def summary(self) -> HostSummary | None:
        """Returns None unless `join` is running."""
        with suppress(FileNotFoundError):
            try:
                with self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                    return None
            except BlockingIOError:
                with suppress(FileNotFoundError, ValidationError):
                    return _SUMMARY.validate_json(self._summary.read_bytes())
                return HostSummary(("`slotbook join` is starting.",))
        return None

    def publish(self, summary: HostSummary) -> None:
        with suppress(OSError):  # A full disk must not keep the devices from being freed.
            files.replace(self._summary, _SUMMARY.dump_json(summary))

    def statement(self) -> Any:
        """Returns the JSON of the last statement that the cluster sent, which is kept after the host has left."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self.path / "statement.json").read_bytes())
        return None

    def keep_statement(self, statement: HostStatement) -> None:
        with suppress(OSError):
            files.replace(self.path / "statement.json", to_json(statement))

    @contextmanager
    def running(self) -> Iterator[None]:
        self._summary.unlink(missing_ok=True)
        with self._locked(fcntl.LOCK_SH):
            yield

    @contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, how)
            yield
        finally:
            os.close(descriptor)
