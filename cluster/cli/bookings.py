"""The commands for bookings: `availability`, `book`, `bookings`, `extend` and `cancel`."""

import math
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import typer

from cluster.cli import completion, times, waitlist, workspaces
from cluster.cli.client import ApiError, Client
from cluster.cli.confirm import Confirm, DryRun, preview_and_apply
from cluster.cli.options import HowLong, LiveBooking, OnlyTenant, Start, TimeZone, listed
from cluster.cli.output import AsJson, local_time, note, say, show_json, show_table
from cluster.cli.waitlist import Deadline, MaxPrice, Notice, Waitlist
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.common.units import format_duration, format_nanos, format_time, parse_amount, parse_duration, to_nanos

GpuType = Annotated[str | None, typer.Option(help="Only devices with these words in their name, such as H100.")]

_PROFILE_TIMEOUT_S = 15 * 60
_MAX_ROWS = 168
_SIZE_COLUMNS = {"prompts": "{requests_per_minute:g}/min x {prompt_tokens:,}", "first token": "{first_token_s:g} s"}
_STARTING_STATES = {"scheduled": "Scheduled", "loading": "Loading the model", "verifying": "Checking the model"}
"""The states of a booking that is not active yet, each with the words that `book --wait` shows for it."""


def availability(
    model: Annotated[
        str | None,
        typer.Argument(
            help="Without a model, it shows devices of any kind and no seats.", autocompletion=completion.models
        ),
    ] = None,
    start: Start = None,
    duration: HowLong = "12h",
    step: Annotated[
        str | None, typer.Option(help="How long each row is.", show_default="an hour, if that fits")
    ] = None,
    gpu_type: GpuType = None,
    timezone: TimeZone = None,
    named_model: Annotated[str | None, typer.Option("--model", hidden=True)] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is free over time.

    $ slotbook availability smol --start 'tomorrow 8:00' --duration 10h
    """
    zone, model, length = times.zone_named(timezone), model or named_model, _read_duration(duration)
    each = _read_duration(step) if step else min(length, timedelta(hours=math.ceil(length / timedelta(days=2))))
    if (steps := math.ceil(length / each)) > _MAX_ROWS:
        raise SlotbookError(f"That would be {steps} rows, and the most is {_MAX_ROWS}. Give a longer --step.")
    window = {"start": times.read_start(start, zone, utc_now()), "duration": f"{length.total_seconds():f}s"}
    report = Client().get("availability", model=model, gpu_type=gpu_type, steps=steps, **window)
    if as_json:
        show_json(report)
        return
    say(times.show_window(report, zone))
    rows = (
        (times.show_time(p["start"], zone), p["gpus"], *([f"{p['seat_tokens_per_s']:g}"] if model else []))
        for p in report["periods"]
    )
    show_table(("from", "free devices", *(["fastest seat, tokens/s"] if model else [])), rows, empty="")


def book(
    duration: HowLong,
    model: Annotated[
        str | None, typer.Argument(help="Leave it out with --gpus.", autocompletion=completion.models)
    ] = None,
    gpus: Annotated[int | None, typer.Option(help="Book this many bare GPUs, for your own programs.")] = None,
    max_nodes: Annotated[
        int | None, typer.Option(help="The most nodes that they may lie on.", show_default="any")
    ] = None,
    workspace: Annotated[str | None, typer.Option(help="The workspace to start on them.")] = None,
    param: workspaces.Parameters = None,
    start: Start = None,
    tokens_per_s: Annotated[float | None, typer.Option(help="Book a seat of this speed, not a whole device.")] = None,
    streams: Annotated[int | None, typer.Option(help="Requests that the seat runs at once.", show_default="1")] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(help="The longest prompt that the seat covers.", show_default="8000, or the context")
    ] = None,
    requests_per_minute: Annotated[
        float | None,
        typer.Option(help="How many prompts of that length, with nothing cached.", show_default="enough for chat"),
    ] = None,
    overflow: Annotated[
        str | None,
        typer.Option(help="What requests beyond its terms do: spot, or wait.", autocompletion=completion.overflows),
    ] = None,
    lend: Annotated[bool, typer.Option("--lend", help="Let spot work use the device while you do not.")] = False,
    gpu_type: GpuType = None,
    key: Annotated[
        list[str] | None,
        typer.Option(help="The id of a key that may use it.", show_default="all", autocompletion=completion.keys),
    ] = None,
    repeat: Annotated[
        str | None,
        typer.Option(help="daily, weekdays, weekly, or days such as mon,thu.", autocompletion=completion.repeats),
    ] = None,
    until: Annotated[str | None, typer.Option(help="The last day of the series.")] = None,
    count: Annotated[int | None, typer.Option(help="The number of bookings in the series.")] = None,
    timezone: TimeZone = None,
    tenant: Annotated[
        str | None, typer.Option(help="For the operator: whose booking it is.", autocompletion=completion.tenants)
    ] = None,
    may_wait: Waitlist = False,
    deadline: Deadline = None,
    notice: Notice = None,
    max_price: MaxPrice = None,
    dry_run: DryRun = False,
    confirm: Confirm = None,
    wait: Annotated[bool | None, typer.Option(help="Wait until it is active.", show_default="if it is for now")] = None,
    as_json: AsJson = False,
) -> None:
    """Book a model on a device, a seat, or bare GPUs.

    $ slotbook book smol --start 'tomorrow 14:00' --duration 90m --tenant search
    $ slotbook book smol --duration 1h --tokens-per-s 30 --streams 2 --tenant search
    $ slotbook book smol --duration 1h --tokens-per-s 30 --prompt-tokens 2000 --requests-per-minute 1 --tenant search
    $ slotbook book smol --start 'monday 9:00' --duration 2h --repeat weekdays --count 10 --tenant search
    $ slotbook book smol --duration 2h --deadline 'in 3 days' --max-price 20 --tenant search
    $ slotbook book --gpus 1 --start 'tomorrow 20:00' --duration 8h --tenant search
    """
    zone = times.zone_named(timezone)
    if (model is None) == (gpus is None):
        raise SlotbookError("Name a model, or ask for GPUs with no model, as in --gpus 2, but not both.")
    if model and max_nodes is not None:
        raise SlotbookError("--max-nodes is for bare GPUs. Give --gpus in place of the model.")
    if (workspace and model) or (param and not workspace):
        raise SlotbookError("--workspace goes with --gpus, and --param with --workspace.")
    if (until or count) and not repeat:
        raise SlotbookError("--until and --count end a series. Add --repeat, as in --repeat weekdays.")
    size = {"streams": streams, "prompt_tokens": prompt_tokens, "requests_per_minute": requests_per_minute}
    if tokens_per_s is None and (given := [term for term, value in (size | {"overflow": overflow}).items() if value]):
        raise SlotbookError(f"--{given[0].replace('_', '-')} is for a seat. Add its speed, as in --tokens-per-s 30.")
    last_day = times.read_day(until, zone, utc_now())
    rule = {"days": repeat, "timezone": zone.key, "until": last_day and str(last_day), "count": count}
    body: dict[str, Any] = {
        "kind": "bare" if model is None else "gpu" if tokens_per_s is None else "seat",
        **({"gpus": gpus, "max_nodes": max_nodes} if model is None else {"model": model}),
        "duration": duration,
        "start": times.read_start(start, zone, utc_now()),
        "gpu_type": gpu_type,
        "tokens_per_s": tokens_per_s,
        **size,
        "overflow": overflow,
        "keys": listed(key),
        "repeat": rule if repeat else None,
        "tenant": tenant,
        "lend": lend,
        "max_price_nanos": None if max_price is None else _read_price(max_price),
        "workspace": workspace and {"name": workspace, "parameters": workspaces.read_parameters(param)},
    }
    pinned = times.pin_start(start, body["start"])
    if may_wait or deadline or notice:
        ends_by = times.read_time(deadline, zone, utc_now()) if deadline else None
        if deadline and not ends_by:
            raise SlotbookError("The deadline must be later than now, as in --deadline 'friday 18:00'.")
        body |= {"deadline": ends_by and ends_by.isoformat(), "notice": notice}
        pinned += times.pin_start(deadline, body["deadline"], "deadline")
        waitlist.join(body, zone, dry_run, confirm, as_json, pinned)
        return
    client = Client()
    quote = partial(_quote, client, body, wait_for_profile=wait is not False)
    describe = partial(_describe_quote, zone=zone)
    create = partial(client.post, "bookings", **body)
    try:
        booking = preview_and_apply(quote, describe, create, dry_run, confirm, as_json, pinned)
    except ApiError as refusal:
        if refusal.code != "no_capacity" or not refusal.next_available or repeat:
            raise
        opening = format_time(datetime.fromisoformat(refusal.next_available))
        offer = "To wait for this window, add --waitlist. " if body["start"] else ""
        offer += "To take or wait for the earliest window that ends by some time, add --deadline TIME."
        raise SlotbookError(f"{refusal} Here that is {times.show_time(opening, zone)}.\n{offer}") from None
    if wait or (wait is None and body["start"] is None):
        note(f"Booked {booking['id']}. Its paid time starts once it is active.")
        booking |= _wait_until_started(client, booking)
    show_json(booking) if as_json else _show_bookings([booking, *(booking["occurrences"] or [])[1:]], zone)
    if booking["state"] in ("failed", "cancelled"):
        raise SlotbookError(f"The booking is {booking['state']}. {booking['reason'] or ''}")
    if workspace and booking["state"] == "active" and not as_json:
        workspaces.show_once_started(client, booking["id"])


def bookings(
    tenant: OnlyTenant = None,
    live: Annotated[bool, typer.Option("--live", help="Only those that have not ended.")] = False,
    timezone: TimeZone = None,
    as_json: AsJson = False,
) -> None:
    """List bookings.

    $ slotbook bookings --live --tenant search
    """
    found = Client().get_all("bookings", tenant=tenant, live=live or None, limit=1000)
    show_json({"data": found}) if as_json else _show_bookings(found, times.zone_named(timezone) if timezone else None)


def extend(
    booking_id: LiveBooking,
    by: Annotated[str | None, typer.Argument(help="How much longer.", metavar="DURATION")] = None,
    duration: Annotated[str | None, typer.Option(help="The same as DURATION.")] = None,
    dry_run: DryRun = False,
    confirm: Confirm = None,
    as_json: AsJson = False,
) -> None:
    """Add time to a booking, at its own price.

    $ slotbook extend bk_0123456789abcdef 30m
    """
    if (by is None) == (duration is None):
        raise SlotbookError("Say once by how much, as in `slotbook extend ID 30m`.")
    post = partial(Client().post, "bookings", booking_id, "extend", duration=by or duration)
    booking = preview_and_apply(partial(post, "preview"), _describe_extension, post, dry_run, confirm, as_json)
    show_json(booking) if as_json else _show_bookings([booking])


def cancel(
    booking_id: LiveBooking,
    series: Annotated[bool, typer.Option("--series", help="Cancel its whole series, earlier bookings too.")] = False,
    dry_run: DryRun = False,
    confirm: Confirm = None,
    as_json: AsJson = False,
) -> None:
    """End a booking now.

    It costs the time used, and any fee.

    $ slotbook cancel bk_0123456789abcdef --series --dry-run
    $ slotbook cancel bk_0123456789abcdef
    """
    client = Client()
    preview = partial(client.post, "bookings", booking_id, "cancel", "preview", query={"series": series})
    delete = partial(client.delete, "bookings", booking_id, series=series)
    booking = preview_and_apply(preview, _describe_cancellation, delete, dry_run, confirm, as_json)
    if as_json:
        show_json(booking)
    else:
        _show_bookings(
            client.get_all("bookings", series=booking["series"]) if series and booking["series"] else [booking]
        )


def describe_kind(booking: Any) -> str:
    if booking["kind"] == "seat":
        return f"seat {booking['streams']} x {booking['tokens_per_s']:g}/s"
    return str(booking["kind"])


def _read_duration(text: str) -> timedelta:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise SlotbookError(f"{error}.") from None


def _read_price(text: str) -> int:
    try:
        return to_nanos(parse_amount(text))
    except ValueError as error:
        raise SlotbookError(f"{error}.") from None


def _quote(client: Client, body: dict[str, Any], *, wait_for_profile: bool) -> Any:
    """Asks for a quote. A seat cannot be quoted until its model's speed is measured, which this may wait for."""
    deadline, is_reported = time.monotonic() + _PROFILE_TIMEOUT_S, False
    while True:
        try:
            return client.post("quotes", **body)
        except ApiError as refusal:
            if refusal.code != "not_profiled" or not wait_for_profile or time.monotonic() > deadline:
                raise
        if not is_reported:
            note(f"Measuring the speed of {body['model']} first, as soon as its device is quiet. Ctrl+C gives up.")
        is_reported = True
        time.sleep(1)


def _describe_quote(quote: Any, zone: ZoneInfo) -> str:
    windows = quote["occurrences"]
    lines = [f"{'First' if windows[1:] else 'When':<7}{times.show_window(windows[0], zone)}"]
    lines += [f"Last   {times.show_window(windows[-1], zone)}"] if windows[1:] else []
    what = f" for {len(windows)} bookings" if windows[1:] else ""
    lines.append(f"Price  {format_nanos(quote['price_nanos'])}{what}, on {quote['gpu_type'] or 'a provider'}")
    lines += ["       It is on an untrusted host, whose owner can read its prompts"] * quote.get("untrusted_host", 0)
    lines += _describe_bare(quote["bare"]) if quote.get("bare") else []
    if (whole := quote["cheaper_gpu_nanos"]) is not None:
        lines.append(
            f"       A whole GPU is cheaper, at {format_nanos(whole)}. To book one, leave out the seat's options"
        )
    if tokens := quote["prompt_tokens"]:
        often = f"{quote['requests_per_minute']:g} a minute of that length with nothing cached, or more shorter ones"
        lines.append(f"Input  Prompts of up to {tokens:,} tokens: {often}")
        lines.append(f"Wait   At most {quote['first_token_s']:g} s for the first token")
    if opening := quote["opening_nanos"]:
        lines.append(
            f"Terms  Once a seat is served, {format_nanos(opening)} for its first input is charged in any case"
        )
    if fee := quote["cancel_fee_percent"]:
        notice = format_duration(timedelta(seconds=quote["cancel_notice_s"]))
        when = f"later than {notice} before the start" if quote["cancel_notice_s"] else "after the start"
        lines.append(f"Terms  Cancelling {when} costs {fee}% of the time not used")
    return "\n".join(lines)


def _describe_bare(terms: Any) -> Iterator[str]:
    def length(term: str) -> str:
        return format_duration(timedelta(seconds=terms[term]))

    yield f"GPUs   {terms['gpus']}, on {'one node' if terms['max_nodes'] == 1 else str(terms['max_nodes']) + ' nodes'}"
    yield f"Terms  Your processes must stop within {length('grace_s')} of the end"
    if terms["release_idle_after_s"]:
        idle, notice = length("release_idle_after_s"), length("notice_s")
        yield f"Terms  If its GPUs are idle for {idle}, you are warned, and {notice} later it is cancelled"


def _describe_extension(extension: Any) -> str:
    added, total = format_nanos(extension["added_nanos"]), format_nanos(extension["price_nanos"])
    return f"Until  {local_time(extension['end'])}\nPrice  {added} more, and {total} in all"


def _describe_cancellation(cancellation: Any) -> str:
    if not (count := len(cancellation["bookings"])):
        return "It has ended already, so there is nothing to cancel."
    fee, used = format_nanos(cancellation["fee_nanos"]), format_nanos(cancellation["used_nanos"])
    return f"Ends   {count} booking{'s' * (count > 1)}\nFee    {fee}, beside {used} for the time used so far"


def _wait_until_started(client: Client, booking: Any) -> Any:
    """Polls a booking until it is active or has ended, and shows each step of its progress once."""
    last_shown = None
    while booking["state"] in _STARTING_STATES:
        percent, progress = booking["download_percent"], _STARTING_STATES[booking["state"]]
        if booking["model_check"] and booking["state"] == "verifying":
            is_early = datetime.fromisoformat(booking["start"]) > utc_now()
            progress = "Warm, and waiting for its time" if is_early else "Waiting for others' requests to finish"
        if booking["kind"] == "bare":
            progress = booking["waiting_for"] or "Scheduled"
        if last_shown != (last_shown := progress if percent is None else f"Fetching the model: {percent // 10 * 10}%"):
            note(last_shown)
        time.sleep(0.2)
        booking = client.get("bookings", booking["id"])
    return booking


def _show_bookings(found: list[Any], zone: ZoneInfo | None = None) -> None:
    def row(b: Any) -> tuple[object, ...]:
        # A booking that ended before it began is shown with the time that was booked.
        window = (local_time(b[edge], zone) for edge in ("start", "booked_end" if b["end"] == b["start"] else "end"))
        amounts = format_nanos(b["price_nanos"]), format_nanos(b["charged_nanos"])
        devices = ", ".join(b["devices"])
        size = [text.format(**b) if b["prompt_tokens"] else None for text in sizes.values()]
        return b["id"], b["tenant"], b["model"], describe_kind(b), b["state"], *window, *amounts, devices, *size

    sizes = _SIZE_COLUMNS if any(booking["prompt_tokens"] for booking in found) else {}
    headings = ("booking", "tenant", "model", "kind", "state", "start", "end", "price", "charged", "devices")
    show_table((*headings, *sizes), map(row, found), empty="No bookings yet.")
    for booking in found:
        if problem := booking["at_risk"] or (len(found) > 1 and booking["reason"]):
            say(f"{booking['id']}: {problem}")
        if (bare := booking.get("bare")) and booking["state"] == "active":
            for node in bare["nodes"]:
                say(f"{booking['id']}: on {node['node']}, CUDA_VISIBLE_DEVICES={node['cuda_visible_devices']}")
            if bare["warning"]:
                say(f"{booking['id']}: {bare['warning']}")
