"""Lists what the gateway must know of a dialect, and the request fields that all dialects share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from cluster.common.chunks import Json
from cluster.engines.dialects.prompt_caches import PromptCaches

Endpoint = Literal["chat/completions", "completions", "embeddings", "rerank"]
"""The path of a request below a replica's URL."""
JsonParser = Callable[[bytes], Json]
"""Parses a JSON object that a client gave as text, and refuses one that is past the gateway's limits."""


def field_names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_GENERATION_FIELDS = field_names("n stop seed temperature top_p logit_bias frequency_penalty presence_penalty logprobs")
_CHAT_FIELDS = field_names("messages top_logprobs response_format tools tool_choice parallel_tool_calls")
"""Every dialect honours these two sets, so an adapter names only its others."""


@dataclass(slots=True)
class RunningCounts:
    """The tokens of one choice so far, as a replica claims them. The values are unchecked JSON."""

    choice: int
    input_tokens: object
    output_tokens: object
    cached_tokens: object = None
    """Prompt tokens that came from a cache, if `input_tokens` leaves those out."""
    prompt_details: object = None
    """A usage's `prompt_tokens_details`, whose cached tokens are a part of `input_tokens`."""


class DialectAdapter:
    """Describes one dialect. The defaults assume nothing beyond OpenAI's own API."""

    # These say what becomes of a request's fields.

    generation_fields = chat_fields = completion_fields = embedding_fields = rerank_fields = frozenset[str]()
    """The fields that it honours beyond those of every dialect. The first set is for both chats and completions."""
    rewritten: frozenset[str] = frozenset()
    """Honoured fields that `translate` may change. It is skipped for a request that has only other honoured ones."""
    translated: frozenset[str] = frozenset()
    """Fields of a generation that no replica is sent, but that `translate` turns into honoured ones."""
    refused: frozenset[str] = frozenset()
    """Fields of a generation that Slotbook cannot meter or stream, or that would change the engine for all tenants."""
    refused_in_pooling: frozenset[str] = frozenset()
    truncation_fields: Mapping[str, object] = {}
    """The fields that make it cut a pooling model's input to the context, where it would otherwise refuse that."""
    alternatives: Mapping[str, str] = {}
    """What a client should send in place of a refused field."""
    neutral_values: Mapping[str, tuple[object, ...]] = {}
    """The values with which a field asks for nothing, for each field where those are not simply the empty ones."""
    inert: frozenset[str] = frozenset()
    """Fields that ask for nothing whatever their value, since they only tune what another field turns on."""
    knows_max_completion_tokens = False
    hides_met_stop = False
    """It never says which stop string it met. Its counts are exact if the gateway ends the answer in its place."""
    rounds_context_up = False
    """The engine may have more context than it was started with. It takes any limit, and stops where that ends."""
    reasoning_name = "reasoning_content"
    """The field of an earlier answer from which the replica gives its reasoning to the template."""

    # These say how a replica is called, and how tenants are kept apart on it.

    headers: Mapping[str, str] = {}
    running_count_fields: tuple[str, ...] = ()
    """The object in a chunk that `take_running_counts` reads, and then its fields for output, input and cache."""
    has_cache_salt = False
    """The replica keeps tenants' caches apart by the salt in `metering_fields`, whoever started it."""
    prompt_caches: type[PromptCaches] | None = None
    """Keeps tenants' caches apart on an engine that Slotbook started, if the dialect has no cache salt."""
    endless_fields: Mapping[str, object] = {}
    """The fields that make a model generate until max_tokens, which the profiler needs."""
    has_kv_metrics = True
    """The replica may have vLLM's metrics, as vLLM does behind any dialect. They are used if they are there."""
    may_abort_prefill = True
    """The replica may stop reading a prompt once its connection is closed. The profiler finds out whether it does."""

    # These say how an answer that was interrupted is continued.

    can_continue = False
    streams_token_ids = False
    """The replica gives the ids of its tokens and takes them back as a prompt, which continues an answer exactly."""
    trims_continued_message = False
    """Many templates trim a message, and the model then says its closing white space again."""
    continues_reasoning = False
    """A continued message may end inside its reasoning, and the replica's parser then goes on from there."""
    takes_mixed_prompt = False
    """A prompt may be a list of token ids followed by text."""

    def __init__(self) -> None:
        generation = _GENERATION_FIELDS | self.generation_fields
        self.honoured: Mapping[Endpoint, frozenset[str]] = {
            "chat/completions": generation | _CHAT_FIELDS | self.chat_fields,
            "completions": generation | {"prompt"} | self.completion_fields,
            "embeddings": field_names("input encoding_format dimensions") | self.embedding_fields,
            "rerank": field_names("query documents top_n") | self.rerank_fields,
        }
        """The only fields that reach a replica. Engines have many others, which escape slots, budgets or caches."""

    def translate(self, endpoint: Endpoint, fields: Json, parse_json: JsonParser) -> None:
        """Changes `fields` in place, putting what other dialects' fields ask for into this dialect's own."""

    def metering_fields(self, cache_salt: str) -> Json:
        """Returns the fields that ask for a stream with token counts: running ones, if the dialect has them."""
        return {"stream": True, "stream_options": {"include_usage": True}}

    def lora_fields(self, served_as: str) -> Json:
        """Returns the fields that have an engine apply the LoRA adapter that it knows by this name or number."""
        return {"model": served_as}

    def continuation_fields(self, *, has_stops: bool, has_media: bool) -> Json:
        """Returns the fields to add to a request whose answer may later have to be continued."""
        return {}

    def chat_from_ids(self, ids: list[int]) -> Json:
        """Returns the fields that put token ids in the place of a chat's prompt, if the replica streams ids."""
        return {}

    def can_parse_rest(self, prompt_ids: list[int]) -> bool:
        """Says whether the replica's parser could begin in the middle of the answer to this chat's prompt."""
        return True

    def take_running_counts(self, chunk: Json, choice: int | None, sequences: int) -> RunningCounts | None:
        """Returns the chunk's counts for one choice, and removes its `usage` unless that is of the whole answer.

        `choice` is the index of the chunk's first choice, if it has one. `sequences` is how many the request has.
        """
        return None

    def is_client_error(self, message: str) -> bool:
        """Says whether an error is the request's fault, although its status blames the server."""
        return False

    def limit_beyond_context(self, message: str) -> str | None:
        """Returns the field that a refusal blames for being above the context, and that therefore limits nothing."""
        return None

    def own_request(self, endpoint: Endpoint, served_name: str, prompt: str, max_tokens: int, **fields: object) -> Json:
        """Returns the body of one of Slotbook's own prompts, with which it checks and profiles a replica."""
        text = {"prompt": prompt} if endpoint == "completions" else {"messages": [{"role": "user", "content": prompt}]}
        body = {"model": served_name, **text, "max_tokens": max_tokens, "temperature": 0, **fields}
        return body | self.metering_fields("slotbook")

    def _rename(self, fields: Json, own_names: Mapping[str, str]) -> None:
        """Gives fields this dialect's names. A value that the client gave under such a name wins, unless neutral."""
        for name in own_names.keys() & fields.keys():
            value, own_name = fields.pop(name), own_names[name]
            if own_name not in fields or fields[own_name] in self.neutral_values[own_name]:
                fields[own_name] = value
