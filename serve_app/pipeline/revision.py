"""Revises a request that a replica has refused for a reason that its client need not know of.

Only the replica knows a prompt's exact length, a provider's limit on output, and what its template takes. It says so
before it reads the prompt, so asking it costs little, and a request that it takes is never changed on a guess.
"""

import re
from collections.abc import Callable
from functools import partial

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from serve_app.common.refused_fields import leave_out, refused_field
from serve_app.pipeline import layout

Revision = Callable[[Json], None]

_LIMIT_TOO_HIGH = re.compile(
    r"max[_ ](completion_|output_|new_)?tokens.*(too large|greater than max|less than|at most|<=|> \d|range|exceed)"
    r"|(range of|exceeds?).{0,40}max[_ ](completion_|output_|new_)?tokens",
    re.IGNORECASE,
)
_LOWEST_OUTPUT_LIMIT = 256
"""A smaller number in a refusal is not taken for the most that a model can generate."""
_LAYOUTS = {
    "reasoning_content.*(unsupported|not permitted)|(unsupported|not permitted).*reasoning_content": (
        layout.with_reasoning_renamed
    ),
    r"\breasoning\b.*(unsupported|not permitted)|(unsupported|not permitted).*\breasoning\b": layout.without_reasoning,
    "tool call id": layout.with_short_call_ids,
    "single tool.call": layout.with_one_call_per_turn,
    "alternate|successive|role '?user'? after|more assistant messages": layout.with_alternating_roles,
    "alternate|system (role|messages?|prompts?).{0,10} not supported|only user and assistant": (
        layout.without_system_message
    ),
}
"""Maps the words of a refusal to the layout that may cure it."""


def revisions_for(refusal: Invalid) -> list[Revision]:
    """Returns the changes that may cure the refusal, the least first."""
    if refusal.code == "context_length_exceeded":
        return [partial(_fit_context, refusal)]
    if _LIMIT_TOO_HIGH.search(refusal.message):
        return [partial(_lower_limit, refusal)]
    if field := refused_field(refusal):
        return [] if field == "temperature" else [partial(leave_out, field)]  # That one changes the answer.
    cures = (cure for words, cure in _LAYOUTS.items() if re.search(words, refusal.message, re.IGNORECASE))
    return [partial(_lay_out, cure) for cure in cures]


def revise(revisions: list[Revision], content: bytes) -> bytes | None:
    """Returns the body with the first of the revisions that changes it, if any does."""
    before = orjson.dumps(body := orjson.loads(content))
    for revision in revisions:
        revision(body)
        if (after := orjson.dumps(body)) != before:
            return after
    return None


def _fit_context(refusal: Invalid, body: Json) -> None:
    """The prompt and the limit together were too long, unless the prompt alone was."""
    context, prompt = refusal.details.get("max_model_len"), refusal.details.get("prompt_tokens")
    room = context - prompt if context and prompt else None
    if (name := _limit_name(body)) not in body or (room is not None and room < 1):
        return
    if room and room < body[name] and "at least" not in refusal.message:  # vLLM stops counting where it is too long.
        body[name] = room
    elif "messages" in body:
        del body[name]  # The end of the context comes before the limit did.
    else:
        body[name] = max(1, body[name] // 2)  # Without a limit, a completion would end after 16 tokens.


def _lower_limit(refusal: Invalid, body: Json) -> None:
    """The model generates fewer tokens than its context has room for, and the refusal says how many."""
    name, numbers = _limit_name(body), map(int, re.findall(r"(?<![\w.-])\d{1,9}\b", refusal.message))
    if lower := [number for number in numbers if _LOWEST_OUTPUT_LIMIT <= number < body.get(name, 0)]:
        body[name] = max(lower)


def _lay_out(cure: Callable[[list[Json]], list[Json]], body: Json) -> None:
    if "messages" in body:
        body["messages"] = cure(body["messages"])


def _limit_name(body: Json) -> str:
    return "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
