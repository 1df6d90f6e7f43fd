"""Parses a request for generation, and checks it as far as slots, money and safety depend on it.

The replica checks the rest. A large body is parsed in a worker process, so what comes out holds no parsed part of it.
"""

import hashlib
import sys
import zlib
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.config.engines import Dialect
from cluster.config.models import Task
from cluster.engines.dialects.adapter import Endpoint
from cluster.engines.dialects.media import MOST_MEDIUM_TOKENS, TEXT_PARTS, checked_media
from cluster.engines.dialects.registry import (
    DEFINED_FIELDS,
    DIALECT_ADAPTERS,
    RICHEST_DIALECT,
    is_neutral,
    translate_fields,
)
from cluster.protocol.snapshot import Replica, Route
from serve_app.common.bodies import dump, encode, parse_object, validate
from serve_app.common.errors import invalid_value, unsupported
from serve_app.common.labels import LABEL_FIELDS, NO_LABELS, Labels, labels_in_body
from serve_app.common.prompts import BLOCK_BYTES, Prompt, PromptParts, estimate_tokens, fixed_estimate
from serve_app.common.streams import MOST_TEMPLATE_TOKENS, TokenBounds
from serve_app.pipeline.handler import Demand
from serve_app.pipeline.layout import standard_layout
from serve_app.pipeline.request_schema import ChatRequest, CompletionRequest, list_inputs

_READ_BY_THE_MODEL: dict[Endpoint, tuple[str, ...]] = {
    "chat/completions": ("messages", "tools", "response_format", "chat_template_kwargs", "documents"),
    "completions": ("prompt", "suffix"),
}
_SHAPES_THE_PROMPT = (
    *("chat_template_kwargs", "reasoning_effort", "tool_choice", "response_format", "suffix"),
    *("add_special_tokens", "truncate_prompt_tokens", "truncation_side"),
)
"""An engine may change the start of the prompt for these, so requests that differ in them share no prefix."""
_MEDIUM_BYTES, _MOST_MEDIA_HASHED = 4 * BLOCK_BYTES, 256
"""A medium takes as many of a prompt's blocks as would a text with its likely tokens."""
_COMPLETION_TOKENS = 16
"""A completion gets OpenAI's default limit, since llama.cpp's own is none."""
_TEMPLATE_TOKENS = 512
"""Money is held for this many tokens more, which a chat template may add to the prompt."""
_MOST_ECHOED_LOGPROBS = 50_000
"""A prompt's log probabilities all come in one event, which is parsed at once."""
_PROMPT_MARGIN = 128
"""A prompt seldom has more than this many tokens, and a quarter, above its estimate."""
_OPENING_BYTES = 256
_PLAIN_CONTENT = str | None
_GRAMMARS = ("grammar", "structured_outputs", "guided_grammar", "guided_choice")
_WITH_TOKEN_IDS = ("logit_bias", "allowed_token_ids", "stop_token_ids")
_CONSTRAINTS = {*_GRAMMARS, "response_format", "json_schema", "guided_json", "guided_regex", "structural_tag"}
_STATELESS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty", "repeat_penalty", "logit_bias"),
    *("allowed_token_ids", "ignore_eos", "stop_token_ids", "skip_special_tokens", "chat_template_kwargs"),
    *("reasoning_effort", "include_reasoning", "verbosity", "tool_choice", "parallel_tool_calls", "top_logprobs"),
    *("tools", "thinking_token_budget", "thinking_budget_tokens"),  # Engines count the reasoning that is in a prompt.
    *_CONSTRAINTS,  # What they shape is held back, and generated again from its start.
    *("messages", "prompt", "n", "seed", "stop", "logprobs"),  # `_can_continue` looks at these more closely.
}
"""Any other field may treat generated tokens differently from the prompt, of which they would become a part.

A penalty or a sampler with state looks only at generated tokens, and a field that shapes the prompt, such as `echo` or
`suffix`, would take the answer for prompt.
"""
_MOST_STOPS, _LONGEST_STOP = 16, 256
_NO_TOOLS = Invalid(
    "unsupported_parameter",
    "tools: this model cannot call tools, since its chat template has none or no tool parser is set for it. Leave "
    "them out or use another model. Its operator can give it a template with tools in engine_args, and on vLLM a "
    "tool_parser.",
    param="tools",
)
"""llama.cpp would drop the tools in silence, and vLLM would name flags that the operator does not write."""


class DialectFields:
    """A request's fields as each dialect takes them, since its replica is chosen later.

    Text, lists and objects are kept as JSON bytes, so a waiting request takes no more memory than its body did.
    """

    def __init__(
        self, endpoint: Endpoint, body: Json, substitutes: Mapping[str, Json] = {}, encoded: Mapping[str, Any] = {}
    ) -> None:
        """`encoded` has the fields of the body that the caller has already encoded."""
        self.labels: Labels = NO_LABELS if LABEL_FIELDS.isdisjoint(body) else labels_in_body(body)
        """No dialect is sent these fields."""
        defined, given = DEFINED_FIELDS[endpoint], {}
        self.given: Json = {}
        for name, value in body.items():
            if name in defined and value is not None:
                given[name], self.given[name] = value, encoded.get(name) or _encoded(value)
        self._offers_tools = bool(given.get("tools")) and given.get("tool_choice") != "none"
        self._echoes = bool(given.get("echo"))
        self._fields: dict[Dialect, Json] = {}
        self._refusals: dict[Dialect, Invalid] = {}
        for dialect, adapter in DIALECT_ADAPTERS.items():
            if adapter.honoured[endpoint].issuperset(given) and adapter.rewritten.isdisjoint(given):
                self._fields[dialect] = self.given
                continue
            try:
                fields = translate_fields(endpoint, dialect, given, parse_object, substitutes)
            except Invalid as refusal:
                self._refusals[dialect] = copy(refusal)  # A copy has no traceback, which would hold the whole body.
            else:
                self._fields[dialect] = {
                    name: self.given[name] if value is given.get(name) else _encoded(value)
                    for name, value in fields.items()
                }
        if not self._fields:
            raise self._refusals[RICHEST_DIALECT]

    def for_replica(self, replica: Replica) -> Json:
        if refusal := self._refusal(replica):
            raise copy(refusal)
        return self._fields[replica.dialect] | {"model": replica.served_name}

    def unsuitable(self, replicas: Sequence[Replica]) -> frozenset[str]:
        """Returns the ids of the replicas that cannot honour the request, and refuses it if that is all of them."""
        if not (self._refusals or self._offers_tools or self._echoes):
            return frozenset()
        refusals = {replica.id: refusal for replica in replicas if (refusal := self._refusal(replica))}
        if refusals and len(refusals) == len(replicas):
            raise copy(refusals[replicas[0].id])
        return frozenset(refusals)

    def _refusal(self, replica: Replica) -> Invalid | None:
        if self._echoes and replica.is_untrusted:
            return unsupported(
                "echo", "an untrusted host's answer is billed by its text, so it cannot hold the prompt."
            )
        return _NO_TOOLS if self._offers_tools and not replica.takes_tools else self._refusals.get(replica.dialect)


@dataclass
class GenerationRequest:
    """A chat or a text completion, reduced to what the pipeline needs of it."""

    endpoint: Endpoint
    fields: DialectFields
    opening: bytes
    """A digest of what every later turn repeats: the messages before the first answer, or the start of a prompt."""
    cache_key: bytes | None
    """A digest of the `prompt_cache_key`."""
    input_bytes: int
    """The size of what the model reads, without its media."""
    prompt: Prompt
    input_tokens: int
    """The count is an estimate, until the model's tokenizer has seen the prompt."""
    may_be_truncated: bool
    media: int
    """The number of images, sounds and videos."""
    media_bytes: int
    model: str
    stream: bool
    wants_usage: bool
    max_tokens: int | None
    asked_max_tokens: int | None
    """The client's own limit, which `max_tokens` is unless the model's context is less."""
    uses_max_completion_tokens: bool
    n: int
    prompts: int
    can_continue: bool
    has_tools: bool
    call_ids: list[str]
    """The tool calls earlier in the conversation have these ids."""
    has_token_ids: bool
    """The prompt of a completion is token ids, and not text."""
    names_tokens: bool
    """The prompt or a sampling field has token ids."""
    has_grammar: bool
    """The request may reach llama.cpp with a grammar, which that applies from the first token, even in reasoning."""
    is_constrained: bool
    """A constraint shapes the content, or forces a tool call."""
    stops: list[str]
    """The stop strings, if the gateway can match them."""
    wants_met_stop = False
    """The client is to learn which stop string ended its answer."""
    fills_context = False
    """The client's max_tokens was more than the context, and was cut to it. It is then as good as no limit."""

    @cached_property
    def identity(self) -> bytes:
        """A digest of what is asked for, which few requests need."""
        return hashlib.sha256(dump([self.model, self.asked_max_tokens, self.fields.given])).digest()

    @property
    def sequences(self) -> int:
        return self.n * self.prompts

    def demand(self, route: Route, salt: str) -> Demand:
        """Refuses the request if this model cannot take it. `salt` keeps apart different tenants' conversations."""
        self._check_against(route)
        self.fills_context = (self.asked_max_tokens or 0) > route.context
        self.max_tokens = route.context if self.fills_context else self.asked_max_tokens
        capacity = route.context * self.prompts
        # A provider may take a longer prompt than the configuration says, and it is billed all the same.
        billable = sys.maxsize if any(replica.is_provider for replica in route.replicas) else capacity
        template = _TEMPLATE_TOKENS if self.endpoint == "chat/completions" else self.prompts
        most_input_tokens = max(self.input_bytes + template, self.input_tokens, capacity if self.media else 0)
        return Demand(
            self.sequences,
            input_tokens=min(self.input_tokens, capacity),
            input_bytes=min(max(self.input_bytes, self.input_tokens), billable),
            most_input_tokens=min(most_input_tokens, billable),
            max_tokens=None if self.fills_context else self.max_tokens,
            conversation=zlib.crc32(salt.encode() + self.opening),
            cache_key=zlib.crc32(salt.encode() + self.cache_key) if self.cache_key else None,
            prefix_hashes=self.prompt.prefix_hashes(salt),
            can_continue=self.can_continue,
            unsuitable=self.fields.unsuitable(route.replicas),
            has_token_ids=self.names_tokens,
        )

    def token_bounds(self, context: int = 0, earlier_output_tokens: int = 0) -> TokenBounds:
        """A token is at least a byte, so only a template, media and a continued answer can add to the prompt's size."""
        added = self.prompts * MOST_TEMPLATE_TOKENS + self.media * max(context, MOST_MEDIUM_TOKENS)
        most_input = self.input_bytes + self.media_bytes + added + earlier_output_tokens
        return TokenBounds(self.sequences, self.n, self.input_tokens, most_input, self.max_tokens, context)

    def keeps_stops_from(self, replica: Replica) -> bool:
        """Says whether the gateway must match the stop strings alone, to know which one was met."""
        return self.wants_met_stop and bool(self.stops) and DIALECT_ADAPTERS[replica.dialect].hides_met_stop

    def body_for(self, replica: Replica, cache_salt: str, cap: int | None = None) -> Json:
        """Returns the body that asks `replica` for the whole answer. `cap` stands in for a missing max_tokens."""
        adapter = DIALECT_ADAPTERS[replica.dialect]
        body = self.fields.for_replica(replica) | adapter.metering_fields(replica.own_salt(cache_salt))
        if adapter.reasoning_name != "reasoning_content" and self.prompt.parts.reasoning_bytes:
            # No text can hold these bytes, since its quotes are escaped.
            own_key = b',"%b":' % adapter.reasoning_name.encode()
            body["messages"] = body["messages"].replace(b',"reasoning_content":', own_key)
        if max_tokens := cap or self._limit_for(replica):
            has_newer_name = self.uses_max_completion_tokens and adapter.knows_max_completion_tokens
            body["max_completion_tokens" if has_newer_name else "max_tokens"] = max_tokens
        return body

    def _limit_for(self, replica: Replica) -> int | None:
        """Returns the max_tokens to ask for first. If that does not fit beside the prompt, the replica will say so."""
        if not (self.fills_context and self.max_tokens):
            return self.max_tokens
        if (
            replica.context and not replica.is_provider
        ):  # An engine ends a chat that has no limit just where its context does.
            needs_limit = self.endpoint == "completions" or DIALECT_ADAPTERS[replica.dialect].rounds_context_up
            return replica.context if needs_limit else None
        # A provider may have a longer context than the configuration says, so a long prompt is left to its judgement.
        room = self.max_tokens - _PROMPT_MARGIN - self.input_tokens * 5 // 4
        return room if room >= self.max_tokens // 2 else self.max_tokens

    def _check_against(self, route: Route) -> None:
        require_task(route, "generate")
        if self.sequences > route.slots:
            raise Invalid(
                "too_many_sequences",
                f"This request needs {self.sequences} slots, one for each choice of each prompt, and a replica "
                f"of {route.model} has {route.slots}. Split it up.",
                param="n" if self.n > 1 else "prompt",
            )


def parse_request(endpoint: Endpoint, content: bytes, media_hosts: Collection[str] = ()) -> GenerationRequest:
    return request_of(endpoint, parse_object(content), media_hosts)


def request_of(
    endpoint: Endpoint, body: Json, media_hosts: Collection[str] = (), substitutes: Mapping[str, Json] = {}
) -> GenerationRequest:
    """Checks a body in OpenAI's form. Another protocol calls this with its translation of what its client sent."""
    if body.get("max_tokens") == -1:  # Programs that were written for llama.cpp or LM Studio send this for no limit.
        del body["max_tokens"]
    is_chat = endpoint == "chat/completions"
    fields = validate(body, ChatRequest if is_chat else CompletionRequest)
    stops, max_tokens = _list_stops(fields.stop), fields.max_completion_tokens or fields.max_tokens
    if is_chat:
        in_parts = [one["content"] for one in body["messages"] if not isinstance(one.get("content"), _PLAIN_CONTENT)]
        media = checked_media(in_parts, media_hosts) if in_parts else []
        _simplify_chat(body)
    else:
        inputs, media = list_inputs(body["prompt"], "prompt"), []
        body["prompt"] = inputs if len(inputs) > 1 else inputs[0]
    # These fields are nearly all of a body, so they are encoded only here.
    encoded = {name: encode(body[name]) for name in _READ_BY_THE_MODEL[endpoint] if body.get(name)}
    in_media = orjson.dumps(media) if media else b""
    settings = orjson.dumps([endpoint, *map(body.get, _SHAPES_THE_PROMPT)])
    if is_chat:
        prompts, opening, prompt = 1, _opening_of(body["messages"]), _chat_prompt(body, encoded, settings)
    else:
        if body.get("echo") and (logprobs := body.get("logprobs")) is not None:
            longest = max(estimate_tokens(one.encode()) if isinstance(one, str) else len(one) for one in inputs)
            if longest * (logprobs + 1) > _MOST_ECHOED_LOGPROBS:
                cure = f"with echo, a prompt may have about {_MOST_ECHOED_LOGPROBS} in all. Ask for fewer."
                raise invalid_value("logprobs", cure)
        prompts, opening = len(inputs), encoded["prompt"][:_OPENING_BYTES]
        prompt = _completion_prompt(inputs, body.get("suffix"), settings)
        max_tokens = max_tokens or _COMPLETION_TOKENS
    is_continuable = (fields.n or 1) * prompts == 1 and _can_continue(endpoint, body, stops)
    return GenerationRequest(
        endpoint=endpoint,
        fields=DialectFields(endpoint, body, substitutes, encoded),
        opening=hashlib.sha256(opening).digest(),
        cache_key=hashlib.sha256(fields.prompt_cache_key.encode()).digest() if fields.prompt_cache_key else None,
        input_bytes=sum(map(len, encoded.values())) - len(in_media),
        prompt=prompt,
        input_tokens=fixed_estimate(prompt.features()),
        may_be_truncated=body.get("truncate_prompt_tokens") is not None,
        media=len(media),
        media_bytes=len(in_media),
        model=fields.model,
        stream=bool(fields.stream),
        wants_usage=bool(fields.stream_options and fields.stream_options.include_usage),
        max_tokens=max_tokens,
        asked_max_tokens=max_tokens,
        uses_max_completion_tokens=is_chat and bool(fields.max_completion_tokens),
        n=fields.n or 1,
        prompts=prompts,
        can_continue=is_continuable,
        has_tools=bool(body.get("tools")) and body.get("tool_choice") != "none",
        call_ids=_call_ids(body["messages"]) if is_chat else [],
        has_token_ids=isinstance(body.get("prompt"), list),
        names_tokens=bool(prompt.parts.token_ids) or any(map(body.get, _WITH_TOKEN_IDS)),
        has_grammar=any(map(body.get, _GRAMMARS)),
        is_constrained=_is_constrained(body),
        stops=stops if stops and _can_match(stops, body) else [],
    )


def require_task(route: Route, task: Task) -> None:
    if route.task != task:
        paths = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}
        use = paths.get(route.task, "/v1/chat/completions or /v1/completions")
        raise Invalid("wrong_endpoint", f"The model {route.model} is served at {use}.", param="model")


def _call_ids(messages: list[Json]) -> list[str]:
    return [given for message in messages if isinstance(given := message.get("tool_call_id"), str)]


def _simplify_chat(body: Json) -> None:
    """Leaves in a chat only what every server and template takes, without changing what it asks for."""
    if not body.get("tools") and body.get("tool_choice") in (None, "auto", "none"):
        for name in ("tools", "tool_choice", "parallel_tool_calls"):
            body.pop(name, None)
    for place, message in enumerate(body["messages"]):
        is_usual = message["role"] in ("user", "assistant") or (message["role"], place) == ("system", 0)
        if not (is_usual and len(message) == 2 and message.get("content")):
            body["messages"] = standard_layout(body["messages"])
            return


def _chat_prompt(body: Json, encoded: Mapping[str, bytes], settings: bytes) -> Prompt:
    """Lays a chat out in the order of most templates: tools, documents, and then each message after its role."""
    tools = encoded.get("tools", b"")
    pieces = [tools, _as_text(body.get("documents"))]
    layout, media, call_bytes, reasoning_bytes = pieces.copy(), 0, 0, 0
    for message in body["messages"]:
        reasoning = _as_text(message["reasoning_content"]) if "reasoning_content" in message else b""
        calls = _as_text(message["tool_calls"]) if "tool_calls" in message else b""
        name, content = _as_text(message["name"]) if "name" in message else b"", message.get("content")
        call_bytes, reasoning_bytes = call_bytes + len(calls), reasoning_bytes + len(reasoning)
        pieces += (b"\n", reasoning)
        layout += (b"\0%b %b\0" % (message["role"].encode(), name), reasoning)
        for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            if (kind := part.get("type")) in TEXT_PARTS:
                pieces.append(said := _as_text(part.get("text") or part.get(kind)))
                layout.append(said)
            else:
                digest, media = hashlib.sha256(orjson.dumps(part)).digest(), media + 1
                layout.append(digest.ljust(_MEDIUM_BYTES if media <= _MOST_MEDIA_HASHED else 0))
        pieces.append(calls)
        layout.append(calls)
    parts = PromptParts(0, len(body["messages"]), media, len(tools), call_bytes, reasoning_bytes, chats=1)
    return Prompt.of(b"".join(pieces), parts, settings, b"".join(layout))


def _completion_prompt(inputs: list[str | list[int]], suffix: object, settings: bytes) -> Prompt:
    text = "\n".join([one for one in inputs if isinstance(one, str)]).encode() + _as_text(suffix)
    token_ids = sum(len(one) for one in inputs if isinstance(one, list))
    return Prompt.of(text, PromptParts(token_ids), settings, b"\0".join(map(_as_text, inputs)))


def _as_text(value: object) -> bytes:
    return value.encode() if isinstance(value, str) else orjson.dumps(value) if value else b""


def _can_continue(endpoint: Endpoint, body: Json, stops: list[str]) -> bool:
    """Says whether a request for one sequence can be continued without changing its answer."""
    others = DEFINED_FIELDS[endpoint].intersection(body) - _STATELESS
    return not (
        (others and any(body[name] is not None and not is_neutral(name, body[name]) for name in others))
        # The random state that follows from a seed would be lost.
        or (body.get("seed") is not None and body.get("temperature") != 0)
        # Log probabilities would differ at the seam.
        or (body.get("logprobs") is not None and body["logprobs"] is not False)
        # Engines disagree on where an answer begins after a last message of the assistant.
        or (endpoint == "chat/completions" and body["messages"][-1]["role"] == "assistant")
        or (stops and not _can_match(stops, body))
    )


def _is_constrained(body: Json) -> bool:
    if body.get("tools") and body.get("tool_choice") not in (None, "none", "auto"):
        return True
    given = _CONSTRAINTS.intersection(body)
    return bool(given) and any(body[name] not in (None, "", {"type": "text"}) for name in given)


def _can_match(stops: list[str], body: Json) -> bool:
    """Says whether the gateway can match these stop strings as the engine does. They must be few and short."""
    # Asked to keep a stop string in its text, vLLM keeps a stop token too, unless that is special and skipped.
    shows_stop_token = body.get("stop_token_ids") or body.get("skip_special_tokens") is False
    return len(stops) <= _MOST_STOPS and all(0 < len(stop) <= _LONGEST_STOP for stop in stops) and not shows_stop_token


def _encoded(value: object) -> object:
    return value if isinstance(value, int | float) else encode(value)


def _list_stops(stop: Any) -> list[str]:
    if stop in (None, ""):
        return []
    stops = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(one, str) for one in stops):
        raise invalid_value("stop", "give text or a list of texts.")
    return stops


def _opening_of(messages: list[Json]) -> bytes:
    roles = [message["role"] for message in messages]
    # Agents send their instructions as a first message of the user, which all of their conversations share.
    first = roles.index("user") if "user" in roles else 0
    return orjson.dumps(messages[: [*roles, "assistant"].index("assistant", first + 1)])
