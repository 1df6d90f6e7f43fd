"""The commands `request` and `requests`, which show why a request was slow or refused."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from cluster.cli import completion, times
from cluster.cli.client import Client
from cluster.cli.options import OnlyKey, OnlyTag, OnlyTenant, OnlyUser, TimeZone
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.common.clock import utc_now
from cluster.common.text import one_line
from cluster.common.units import format_nanos, parse_duration

_WHEN = "Such as 2h, for so long ago, or 'yesterday 14:00'."


def request(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="The x-request-id header of its answer.")],
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """Show where one request ran, how long it waited, and how it ended.

    $ slotbook request 0b9d6f0e-5d0a-4c57-9a3e-7c1f2b8e4d61
    """
    zone, found = times.zone_named(timezone), Client().get("requests", request_id)
    if as_json:
        return show_json(found)
    fallbacks = ", ".join("{model} ({error})".format(**one) for one in found["fallbacks"])
    tokens = "{input_tokens:,} in ({cached_input_tokens:,} cached), {output_tokens:,} out".format(**found)
    lines = {
        "Request": "{id} to {endpoint}, through {gateway}".format(**found),
        "Arrived": local_time(found["at"], zone),
        "Outcome": _outcome(found),
        "Tenant": found["tenant"],
        "Key": found["key"] and found["key"] + (f" ({found['key_name']})" if found["key_name"] else ""),
        "Member": found["member"],
        "User": found["user"],
        "Tags": ", ".join(found["tags"]),
        "Model": found["model"],
        "Asked for": found["requested_model"] != found["model"] and found["requested_model"],
        "Given up": fallbacks,
        "Tier": found["tier"] and found["tier"] + (f", under {found['booking']}" if found["booking"] else ""),
        "Overflow": found["overflow"],
        "Replicas": ", ".join(found["replicas"]),
        "Queued": found["attempts"] and _queued(found),
        "First token": _seconds(found["first_token_s"]),
        "Speed": found["tokens_per_s"] and f"{found['tokens_per_s']:.1f} tokens/s",
        "Paused": _seconds(found["paused_s"] or None),
        "Slow reader": _seconds(found["slow_reader_s"] or None),
        "Took": _seconds(found["duration_s"]),
        "Tokens": found["input_tokens"] and tokens + (", estimated" if found["estimated"] else ""),
        "Charged": format_nanos(found["charged_nanos"]),
        "Response": found["response_id"],
        "Trace": found["trace_id"],
    }
    for name, text in lines.items():
        if text:
            say(one_line(f"{name:<13}{text}"))
    if len(found["attempts"]) > 1:
        names = ("model", "replica", "queue_reason", "preempted_for")
        rows = ([*map(one.get, names), *map(_seconds, (one["started_s"], one["ended_s"]))] for one in found["attempts"])
        say("")
        show_table(("model", "replica", "waited for", "preempted for", "started", "ended"), rows, empty="")
    return None


def requests(
    tenant: OnlyTenant = None,
    key: OnlyKey = None,
    member: Annotated[str | None, typer.Option(help="Only this member's.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The model that was asked for, or answered.", autocompletion=completion.models)
    ] = None,
    user: OnlyUser = None,
    tag: OnlyTag = None,
    status: Annotated[
        str | None, typer.Option(help="An HTTP status, or running, completed, refused, failed or abandoned.")
    ] = None,
    slower_than: Annotated[str | None, typer.Option(help="Only those that took longer in all, such as 30s.")] = None,
    first_token_after: Annotated[str | None, typer.Option(help="Only those whose first token took longer.")] = None,
    since: Annotated[str | None, typer.Option(help=_WHEN)] = None,
    before: Annotated[str | None, typer.Option(help=_WHEN)] = None,
    limit: Annotated[int, typer.Option(min=1, max=200, help="How many.")] = 20,
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """List recent requests, newest first.

    $ slotbook requests --first-token-after 5s --since 2h
    $ slotbook requests --tenant search --status refused
    """
    zone = times.zone_named(timezone)

    def read(text: str | None) -> str | None:
        with suppress(ValueError):
            return (utc_now() - parse_duration((text or "").removesuffix("ago"))).isoformat()
        return text and (times.read_time(text, zone, utc_now(), "past") or utc_now()).isoformat()

    query = {"tenant": tenant, "key": key, "member": member, "model": model, "user": user, "tag": tag}
    query |= {"status" if status and status.isdecimal() else "outcome": status}
    query |= {"slower_than": slower_than, "first_token_after": first_token_after}
    page = Client().get("requests", **query, since=read(since), before=read(before), limit=limit)
    if page["unreachable"]:
        note(f"The requests that came through {', '.join(page['unreachable'])} are missing, as it does not answer.")
    if as_json:
        return show_json(page)
    rows = (
        (
            *(r["id"], local_time(r["at"], zone), r["tenant"], r["key_name"] or r["key"]),
            *(r["model"] or r["requested_model"], _outcome(r), _queued(r)),
            *(_seconds(r["first_token_s"]), _seconds(r["duration_s"]), r["input_tokens"], r["output_tokens"]),
        )
        for r in page["data"]
    )
    headings = ("request", "arrived", "tenant", "key", "model", "outcome", "queued", "first token", "took", "in", "out")
    show_table(headings, rows, empty="No such request is kept.")
    if page["has_more"]:
        note(f"For older ones, add --before {page['data'][-1]['at']}")
    return None


def _outcome(found: Any) -> str:
    return str("{outcome}: {status} {error}".format(**found) if found["error"] else found["outcome"])


def _queued(found: Any) -> str:
    return "{queue_s:.3f} s ({queue_reason})".format(**found).removesuffix(" (none)")


def _seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.3f} s"
