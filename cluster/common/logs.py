"""Writes the logs of gateways and actors as one JSON object a line, each process to a file of its own.

Ray's settings cannot do this. `ray.LoggingConfig` takes over the driver's terminal too. Serve's setting covers only its
own logger, and on the fast path turns whatever a replica writes to stderr into lines that its level then drops.
"""

import json
import logging
import traceback
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from typing import Any, TypeVar, cast
from urllib.parse import quote

from cluster.common.build import PACKAGES
from cluster.common.paths import Paths
from cluster.common.units import MIB

T = TypeVar("T")

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")
"""The id of the request that the current task serves, which is added to each line that it logs."""
TRACEPARENT: ContextVar[str] = ContextVar("traceparent", default="")
"""The header that places an engine's spans under that request's. It is empty while tracing is off."""

_MAX_FILE_BYTES = 16 * MIB
_BACKUP_COUNT = 2


class JsonLines(logging.Formatter):
    """Formats a record as one line of JSON. A caller adds fields to it with `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        is_ours, request_id = record.name.partition(".")[0] in PACKAGES, REQUEST_ID.get()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            # Libraries get one line only, because asyncio's further lines show the values that a task held.
            "message": record.getMessage() if is_ours else record.getMessage().partition("\n")[0],
            **({"request_id": request_id} if request_id else {}),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An error inside a request or a library may quote a prompt, an answer or a key.
            may_quote = request_id or not is_ours
            line["traceback"] = "".join(_redacted_traceback(error) if may_quote else traceback.format_exception(error))
        return json.dumps(line)


def write_to(paths: Paths, name: str) -> logging.Handler:
    """Sends this process's log to a rotating file of that name. On a full disk, only the lines are lost."""
    with suppress(OSError):
        paths.logs.mkdir(parents=True, exist_ok=True)
    file = paths.logs / f"{quote(name, safe='')[-200:]}.jsonl"
    handler = RotatingFileHandler(file, maxBytes=_MAX_FILE_BYTES, backupCount=_BACKUP_COUNT, delay=True)
    handler.setFormatter(JsonLines())
    logging.getLogger().addHandler(handler)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    return handler


def logged(actor_class: type[T], paths: Paths, name: str) -> type[T]:
    """Returns a subclass of the actor that sets up its process's log file before it does anything else."""

    def __init__(self: Any, *arguments: object) -> None:
        write_to(paths, name)
        actor_class.__init__(self, *arguments)

    attributes = {"__init__": __init__, "__module__": actor_class.__module__}
    return cast(type[T], type(actor_class.__name__, (actor_class,), attributes))


def _redacted_traceback(error: BaseException) -> Iterator[str]:
    """Yields the type and the stack of an error and of its causes, but none of their messages."""
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    cause: BaseException | None = error
    while link and cause:  # The errors may form a cycle, but the links do not.
        yield f"{type(cause).__name__}, raised at:\n"
        yield from link.stack.format()
        link, cause = link.__cause__ or link.__context__, cause.__cause__ or cause.__context__
