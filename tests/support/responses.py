"""Requests to /v1/responses, and their events, without a gateway."""

from openai.types import responses as types
from pydantic import TypeAdapter

from serve_app.api.responses.output import ResponseBuilder
from serve_app.api.responses.translation import translate
from serve_app.common.bodies import dump

EVENT = TypeAdapter(types.ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": True}
CLOCK = {"type": "function", "name": "clock", "description": "The time."}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [CLOCK]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}


def translated(**fields):
    return translate({"model": "m", "input": "Hi"} | fields)


def builder_for(asked):
    return ResponseBuilder("resp_1", 100, asked.echo, asked.form)


def begun(*chunks, **fields):
    output = builder_for(translated(**fields))
    return output, output.opening() + output.add(list(chunks))


def check(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_json(dump(event), strict=True)
