"""The logs of gateways and actors: one JSON object a line, in a file of their own.

Ray's settings cannot do this. `ray.LoggingConfig` takes over the driver's terminal too. Serve's covers only its own
logger, and on the fast path turns whatever a replica writes to stderr into lines that its level then drops.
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

from cluster.common.paths import Paths
from cluster.common.units import MIB

T = TypeVar("T")

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

_OURS = ("cluster", "serve_app")
_FILE_BYTES = 16 * MIB
_OLDER_FILES = 2


class JsonLines(logging.Formatter):
    """Further fields come from `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        is_ours, request_id = record.name.partition(".")[0] in _OURS, REQUEST_ID.get()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            # After its first line, asyncio's message shows the values that a task held.
            "message": record.getMessage() if is_ours else record.getMessage().partition("\n")[0],
            **({"request_id": request_id} if request_id else {}),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            may_quote = request_id or not is_ours  # a prompt, an answer or a key
            line["traceback"] = "".join(_without_texts(error) if may_quote else traceback.format_exception(error))
        return json.dumps(line)


def write_to(paths: Paths, name: str) -> logging.Handler:
    """For the rest of this process. A full disk costs only the lines."""
    with suppress(OSError):
        paths.logs.mkdir(parents=True, exist_ok=True)
    file = paths.logs / f"{quote(name, safe='')[-200:]}.jsonl"
    handler = RotatingFileHandler(file, maxBytes=_FILE_BYTES, backupCount=_OLDER_FILES, delay=True)
    handler.setFormatter(JsonLines())
    logging.getLogger().addHandler(handler)
    for package in _OURS:
        logging.getLogger(package).setLevel(logging.INFO)
    return handler


def logged(actor_class: type[T], paths: Paths, name: str) -> type[T]:
    """The same actor, whose process writes its log under that name."""

    def __init__(self: Any, *arguments: object) -> None:
        write_to(paths, name)
        actor_class.__init__(self, *arguments)

    members = {"__init__": __init__, "__module__": actor_class.__module__}
    return cast(type[T], type(actor_class.__name__, (actor_class,), members))


def _without_texts(error: BaseException) -> Iterator[str]:
    """Its kind and where it was raised, and then the same of what led to it."""
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    cause: BaseException | None = error
    while link and cause:  # the links have no cycle, which the errors may
        yield f"{type(cause).__name__}, raised at:\n"
        yield from link.stack.format()
        link, cause = link.__cause__ or link.__context__, cause.__cause__ or cause.__context__
