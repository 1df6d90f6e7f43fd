"""Reads a request to /v1/responses, with whatever it refers to in the store, into all that its run needs."""

import codecs
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from cluster.config.schema import GatewayConfig
from serve_app.api.protocol import ClientCall
from serve_app.api.responses.compaction import COMPACT_PATH, asking_for_a_summary, standing_messages
from serve_app.api.responses.history import HistoryReader, References, merge, references_in, resolved
from serve_app.api.responses.output import OutputForm
from serve_app.api.responses.retention import Retention
from serve_app.api.responses.store import RunKey, TurnSegment, join_input
from serve_app.api.responses.translation import input_items, translate
from serve_app.common.bodies import EncodedList, dump, encode, parse_object
from serve_app.common.labels import LABEL_FIELDS
from serve_app.pipeline.request import GenerationRequest, request_of

_OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "verbosity": "text.verbosity"}
"""Maps each field of a chat that this protocol calls something else to its name here."""


class ParsedRequest(NamedTuple):
    """Every large part is JSON bytes, since this may come from a worker process."""

    request: GenerationRequest
    echo: Json
    form: OutputForm
    headers: dict[str, str]
    stored_input: bytes | None
    """What is to be stored of the conversation, if the response is to be stored."""
    standing: EncodedList | None
    """The messages that a compaction keeps, if the request is for one."""


class _Options(NamedTuple):
    media_hosts: Collection[str]
    may_store: bool
    is_compaction: bool
    is_openai_sdk: bool
    segments: list[TurnSegment]
    """The conversation's segments, of which the last is the new response's own."""


async def read_request(
    call: ClientCall, response_id: str, retention: Retention, config: GatewayConfig
) -> ParsedRequest:
    options = _Options(
        config.media_hosts,
        may_store=bool(config.stored_responses and call.caller.tenant),
        is_compaction=call.path == COMPACT_PATH,
        is_openai_sdk=b"x-stainless-lang" in call.headers,  # They all send this, whatever user agent they are given.
        segments=[TurnSegment(response_id, 1)],
    )
    content = await call.body.read()
    parsed = await call.body.parse(partial(_parse_alone, options), content)
    if isinstance(parsed, ParsedRequest):
        return parsed

    reader = HistoryReader(retention, call.caller, call.body, len(content))
    outputs, conversation = await reader.outputs(parsed.items), list[bytes]()
    if parsed.previous:
        segments, conversation = await reader.conversation(parsed.previous)
        oldest = RunKey.of(segments[0].response_id, call.caller.tenant or "")
        shared, turns = merge(segments, is_oldest_fresh=retention.is_fresh(oldest))
        options = options._replace(segments=[*shared, TurnSegment(response_id, turns)])
    whole = dump({"body": content.removeprefix(codecs.BOM_UTF8), "conversation": conversation, "outputs": outputs})
    return await call.body.parse(partial(_parse_with_history, options), whole)


@contextmanager
def in_own_names() -> Iterator[None]:
    """Makes a refusal name the field that the client sent, and not the chat's field that it was translated into."""
    try:
        yield
    except Refusal as refusal:
        refusal.param = _OWN_NAMES.get(refusal.param or "", refusal.param)
        raise


def _parse_alone(options: _Options, content: bytes) -> ParsedRequest | References:
    body = parse_object(content)
    return references_in(body) or _parsed(options, body, [])


def _parse_with_history(options: _Options, content: bytes) -> ParsedRequest:
    body, conversation, outputs = parse_object(content).values()
    return _parsed(options, body | {"input": resolved(input_items(body.get("input")), outputs)}, conversation)


def _parsed(options: _Options, body: Json, conversation: list[list[Json]]) -> ParsedRequest:
    earlier, items = _flat(conversation), input_items(body.get("input"))
    asked = asking_for_a_summary(body, earlier) if options.is_compaction else body
    chat, settings, form, dropped = translate(
        asked, earlier, may_store=options.may_store, is_openai_sdk=options.is_openai_sdk
    )
    chat |= {name: body[name] for name in LABEL_FIELDS.intersection(body)}
    with in_own_names():
        request = request_of("chat/completions", chat, options.media_hosts)
    *shared, own = options.segments
    own_items = _flat(conversation[len(shared) :]) + items
    return ParsedRequest(
        request,
        echo={name: value if isinstance(value, bool) else encode(value) for name, value in settings.items()},
        form=form,
        headers={"x-slotbook-dropped-tools": ", ".join(dropped)} if dropped else {},
        stored_input=join_input(options.segments, own_items) if settings["store"] else None,
        standing=standing_messages(earlier + items, own.response_id) if options.is_compaction else None,
    )


def _flat(lists: list[list[Json]]) -> list[Json]:
    return [item for items in lists for item in items]
