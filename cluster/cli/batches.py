"""The commands `batch`, `batches` and `files`, which send a file of requests as a batch and fetch its results."""

import hashlib
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Annotated, Any

import orjson
import typer

from cluster.cli.client import ApiError, Client
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.common.errors import SlotbookError
from cluster.common.units import MIB, format_nanos

_BATCH_ID = re.compile(r"batch_[0-9a-f]+")
_ENDPOINT = re.compile(rb'"url"\s*:\s*"(/v1/(?:chat/completions|completions|responses|embeddings))"')
_ENDED = ("completed", "failed", "expired", "cancelled")
_DIGEST = "slotbook_sha256"
"""The metadata of a batch that this command made holds the hash of its file under this name."""
_POLL_EVERY_S = 1
_LOG_EVERY_S = 30
_INTERRUPTED = 130


def batch(
    source: Annotated[str, typer.Argument(metavar="FILE", help="Requests in OpenAI's batch format, or a batch's id.")],
    output: Annotated[
        Path | None, typer.Option(help="Write the results here.", show_default="NAME.results.jsonl, beside NAME.jsonl")
    ] = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print the batch's id, and do not wait for it.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the batch, and write what it has finished.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a file of requests in idle time, and write the results in its order.

    The batch goes on after Ctrl+C, and the same command attaches to it again. The exit status is 0 only if every
    request was answered.

    $ slotbook batch evals.jsonl
    $ slotbook batch evals.jsonl --no-wait
    $ slotbook batch BATCH_ID --output results.jsonl
    $ slotbook batch BATCH_ID --cancel
    """
    client, file = Client(timeout_s=600), None if _BATCH_ID.fullmatch(source) else Path(source)
    if file and not file.is_file():
        raise SlotbookError(f"There is no file named {source}. Give a file of requests, or a batch's id.")
    if cancel and not client.own_tenant():  # The operator may cancel a batch, but may not read its results.
        no_wait = True
    if not (no_wait or cancel):  # Nothing is paid for whose results cannot be written.
        _results_path(Path(source), output)
    found = _find_or_send(client, file, may_send=not cancel) if file else client.openai("GET", "batches", source)
    if cancel and found["status"] not in _ENDED:
        found = client.openai("POST", "batches", found["id"], "cancel")
    if not no_wait:
        found = _collect(client, found, _results_path(Path(source), output))
    if as_json:
        show_json(found)
    elif no_wait:
        say(found["id"])
    if not (no_wait or cancel) and (found["status"] != "completed" or found["request_counts"]["failed"]):
        raise typer.Exit(1)


def batches(as_json: AsJson = False) -> None:
    """List batches, newest first.

    $ slotbook batches
    """
    found = list(_all_batches(Client()))
    if as_json:
        return show_json({"data": found})
    rows = (
        (
            *(one["id"], one["tenant"], one["model"], one["status"], *one["request_counts"].values()),
            *(format_nanos(one["charged_nanos"]), _time(one["created_at"])),
        )
        for one in found
    )
    headings = ("id", "tenant", "model", "status", "requests", "answered", "failed", "charged", "created")
    return show_table(headings, rows, empty="There are no batches.")


def files(
    delete: Annotated[list[str] | None, typer.Option(metavar="FILE_ID", help="First delete this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the files that count toward your tenant's quota.

    $ slotbook files
    $ slotbook files --delete FILE_ID
    """
    client = Client()
    for file_id in delete or ():
        client.openai("DELETE", "files", file_id)
    page = client.openai("GET", "files")
    if as_json:
        return show_json(page)
    rows = ((one["id"], one["filename"], f"{one['bytes']:,}", _time(one["expires_at"])) for one in page["data"])
    return show_table(("id", "name", "bytes", "expires"), rows, empty="There are no files.")


def _results_path(source: Path, output: Path | None) -> Path:
    """Returns the file to write the results to, if it can be written and nothing is lost by that."""
    target = output or source.with_name(f"{source.stem}.results.jsonl")
    if target.exists() and not output:
        raise SlotbookError(f"{target} exists already. Move it away, or name a file to write with --output.")
    if target.exists() and (not target.is_file() or (source.exists() and target.samefile(source))):
        raise SlotbookError(f"{target} cannot take the results. Give --output a file other than that of the requests.")
    try:
        TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise SlotbookError(f"{target} cannot be written: {error.strerror}. Give another --output.") from None
    return target


def _find_or_send(client: Client, file: Path, *, may_send: bool) -> Any:
    """Returns this file's batch whose results are still to be fetched, so that it is not paid twice, or a new one."""
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
        uploaded = {one["id"] for one in client.openai("GET", "files")["data"]}
        for one in _all_batches(client):
            if (one["metadata"] or {}).get(_DIGEST) == digest and one["input_file_id"] in uploaded:
                note(f"This file was sent at {_time(one['created_at'])}, as {one['id']}.")
                return one
        if not may_send:
            raise SlotbookError(f"No batch of {file} is waiting. `slotbook batches` lists all that there are.")
        content.seek(0)
        endpoint = _ENDPOINT.search(content.read(16 * MIB).replace(b"\\/", b"/"))
        content.seek(0)
        name = file.name.encode(errors="replace").decode()
        sent = client.openai("POST", "files", files={"file": (name, content)}, data={"purpose": "batch"})
    terms = {
        "input_file_id": sent["id"],
        "endpoint": endpoint[1].decode() if endpoint else "/v1/chat/completions",  # Slotbook says what is wrong.
        "completion_window": "24h",
        "metadata": {_DIGEST: digest},
    }
    try:
        made = client.openai("POST", "batches", json=terms)
    except ApiError as error:
        if error.type != "server_error":  # After one of those the batch may exist, and is found by its file.
            client.openai("DELETE", "files", sent["id"])
        raise
    if not made["in_progress_at"]:
        client.openai("DELETE", "files", sent["id"])
        raise SlotbookError("\n".join([f"{file} was not run, and nothing was charged.", *_errors(made)]))
    note(f"Sent {made['request_counts']['total']:,} requests as {made['id']}. They run when the model has idle time.")
    return made


def _all_batches(client: Client) -> Iterator[Any]:
    page: Any = {"has_more": True, "last_id": ""}
    while page["has_more"]:
        page = client.openai("GET", "batches", params={"limit": 100, "after": page["last_id"]})
        yield from page["data"]


def _collect(client: Client, found: Any, target: Path) -> Any:
    """Waits for the batch to end, writes its results, and returns it as it ended."""
    try:
        found = _wait(client, found)
        if result_files := list(filter(None, (found["output_file_id"], found["error_file_id"]))):
            _write_in_order(client, result_files, target)
    except KeyboardInterrupt:
        note(f"\nThe batch goes on. For its results, run this command again, or: slotbook batch {found['id']}")
        note(f"To stop it, run: slotbook batch {found['id']} --cancel")
        raise typer.Exit(_INTERRUPTED) from None
    if _DIGEST in (found["metadata"] or {}):
        with suppress(ApiError):  # This frees the quota, and shows that the results have been fetched.
            client.openai("DELETE", "files", found["input_file_id"])
    note("\n".join([*_errors(found), f"Wrote {target}." if result_files else "There are no results."]))
    return found


def _wait(client: Client, found: Any) -> Any:
    """Shows progress, and outlasts a restart of Slotbook. A log gets a line now and then instead of every change."""
    shown_s, outage, told = 0.0, "", None
    while True:
        if (problem := found["model_problem"]) not in (None, told):
            note("\n" * sys.stderr.isatty() + f"The batch waits, since {found['model']} is unavailable. {problem}")
            told = problem
        text, has_ended = _progress(found) + outage, found["status"] in _ENDED
        if sys.stderr.isatty():
            print(f"\r{text}\x1b[K", end="\n" * has_ended, file=sys.stderr, flush=True)
        elif has_ended or not shown_s or time.monotonic() - shown_s >= _LOG_EVERY_S:
            note(text)
            shown_s = time.monotonic()
        if has_ended:
            return found
        time.sleep(_POLL_EVERY_S)
        try:
            found, outage = client.openai("GET", "batches", found["id"]), ""
        except SlotbookError as error:
            if isinstance(error, ApiError) and error.type != "server_error":
                raise
            outage = " Slotbook is away."


def _progress(found: Any) -> str:
    counts = "{completed:,} of {total:,} answered, {failed:,} failed".format(**found["request_counts"])
    return f"{found['status'].replace('_', ' ').capitalize()}: {counts}, cost {format_nanos(found['charged_nanos'])}."


def _write_in_order(client: Client, result_files: list[str], target: Path) -> None:
    """The results may be gigabytes, so only their places are sorted. Their ids sort in the order of the requests."""
    with TemporaryFile(dir=target.parent) as fetched, TemporaryDirectory(dir=target.parent) as folder:
        for file_id in result_files:
            client.download(file_id, fetched)
        with (staged := Path(folder, "results")).open("wb") as ordered:
            for _, start in sorted(_ids_and_places(fetched)):
                fetched.seek(start)
                ordered.write(fetched.readline())
        staged.replace(target)


def _ids_and_places(results: IO[bytes]) -> Iterator[tuple[str, int]]:
    start = results.seek(0)
    for line in results:
        yield orjson.loads(line)["id"], start
        start += len(line)


def _errors(found: Any) -> list[str]:
    return [error["message"] for error in found["errors"]["data"]] if found["errors"] else []


def _time(unix_s: int) -> str:
    return local_time(datetime.fromtimestamp(unix_s, UTC).isoformat())
