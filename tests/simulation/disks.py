"""The log's store, in memory, and journals' files that can find their disk full."""

import errno
import os
from contextlib import suppress
from itertools import count, takewhile

from cluster.ledger.stores import name_of
from tests.simulation.loop import later


class Store:
    def __init__(self, rng, on_record):
        self.files, self._replaceable = {}, {}
        self.is_full = self.is_flaky = 0
        self._rng, self._on_record = rng, on_record
        self._in_flight = []

    def create(self, name, content):
        if self.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        if self.is_flaky and self._rng.random() < 0.5:
            if self._rng.random() < 0.7:  # The write arrives all the same.
                self._in_flight.append((name, content))
                later(self._rng.choice([0, 0.1, 3]), self.land)
            raise OSError(errno.EIO, "The bucket did not answer")
        self._put(name, content)

    def land(self):
        while self._in_flight:
            with suppress(FileExistsError):
                self._put(*self._in_flight.pop(0))

    def overwrite(self, name, content):
        self._replaceable[name] = content

    def read(self, name):
        return self.files.get(name, self._replaceable.get(name))

    def read_range(self, name, start, size):
        return (content := self.read(name)) and content[start : start + size]

    def has(self, name):
        return name in self.files

    def names(self, folder):
        return []

    def stamps(self):
        return ((number, "unchanged") for number in range(1, len(self.files) + 1))

    def read_from(self, number):
        return takewhile(bool, (self.read(name_of(n)) for n in count(number)))

    def has_later(self, number, *, thorough):
        return len(self.files) > number

    def _put(self, name, content):
        if name in self.files:
            raise FileExistsError(errno.EEXIST, "It exists")
        self.files[name] = content
        later(0, self._on_record)


class JournalFile:
    def __init__(self, file, node):
        self._file, self._node = file, node

    def write(self, line):
        """A full disk takes only what fits in the space that the file already has."""
        if not self._node.is_disk_full:
            return self._file.write(line)
        if room := os.fstat(self._file.fileno()).st_size - self._file.tell():
            return self._file.write(line[:room])
        raise OSError(errno.ENOSPC, "No space left on device")

    def seek(self, offset):
        return self._file.seek(offset)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._file.close()
