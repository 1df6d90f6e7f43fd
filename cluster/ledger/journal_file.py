"""A gateway's usage journal is a file of lines, and whatever is whole can be read from a damaged one.

Each line is a usage record in JSON, whose last fields are its position in the journal and a checksum. The ledger
recognises a repeat by that position, so damage to one line must not move the others. The spaces after the last line
reserve disk space for the runs that are under way.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from cluster.common.errors import explain
from cluster.common.paths import Paths
from cluster.ledger import migrations
from cluster.protocol.records import UsageRecord

SUFFIX = ".jsonl"
DAMAGED_SUFFIX = ".damaged"
"""A damaged journal is kept under this suffix once its whole lines are recorded."""
PADDING = b" "
_START = b'{"id":'
_CHECKED_LINE = re.compile(rb'((.*),"position":(\d+)),"crc32":(\d+)\}')


class JournalContents(NamedTuple):
    runs: dict[int, UsageRecord]
    """Each usage record that is whole is kept under its position."""
    is_damaged: bool


def decode(content: bytes) -> JournalContents:
    runs: dict[int, UsageRecord] = {}
    following, damaged, is_damaged = 0, bytearray(), False
    # Splitting before each run too finds both of two lines whose newline was destroyed.
    for line in filter(None, content.rstrip(PADDING).replace(_START, b"\n" + _START).split(b"\n")):
        end = line.rfind(b"}") + 1
        position, run = _decode_line(line[:end])
        if run:
            if position is None:
                position = following + migrations.count_unnumbered_lines(damaged, len(line))
            is_damaged |= bool(damaged) or position != following or end < len(line)
            runs[position], following, damaged = run, position + 1, bytearray()
        else:
            damaged += line
    return JournalContents(dict(sorted(runs.items())), is_damaged or bool(damaged))


def damage_message(path: Path) -> str:
    return (
        f"The usage journal {path.with_suffix('')}.* is damaged. Each whole line of it is billed once, and the "
        "requests in the damaged ones may not be. Once its name ends in .damaged, move it elsewhere to clear this."
    )


def unreadable_message(error: OSError) -> str:
    return f"A usage journal cannot be read, so its requests are not billed yet. {explain(error)}"


def damage_in(paths: Paths) -> Iterator[str]:
    """Describes each damaged journal in a state directory, of whichever node."""
    for folder in (paths.journals, *sorted(paths.state.glob(f"nodes/*/{paths.journals.name}"))):
        for path in sorted(folder.glob(f"*{SUFFIX}")):
            try:
                # A gateway may be in the middle of a line, which is whole at the second reading.
                if all(decode(path.read_bytes()).is_damaged for _ in range(2)):
                    yield damage_message(path)
            except FileNotFoundError:
                pass  # A gateway has just finished with it.
            except OSError as error:
                yield unreadable_message(error)
        yield from map(damage_message, sorted(folder.glob(f"*{DAMAGED_SUFFIX}")))


def _decode_line(line: bytes) -> tuple[int | None, UsageRecord | None]:
    """Returns a line's position and usage record. The record is None if the line is damaged."""
    with suppress(ValidationError):
        if not (found := _CHECKED_LINE.fullmatch(line)):
            return None, migrations.read_unnumbered_line(line)
        if b"%d" % zlib.crc32(found[1]) == found[4]:
            return int(found[3]), UsageRecord.model_validate_json(found[2] + b"}")
    return None, None
