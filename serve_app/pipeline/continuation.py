"""Continues an answer that was preempted or broke off, so that its client sees one unbroken stream.

The answer so far becomes a part of the next attempt's prompt. A replica that streamed its token ids is given those
back. It gets the text instead, as a last message to continue or at the end of a completion's prompt, if it streams no
ids, if the request has media, if another kind of replica began the answer, or if the last chunk held several tokens.
"""

from collections.abc import Sequence

import orjson

from cluster.common.chunks import Json
from cluster.engines.dialects.adapter import DialectAdapter, Endpoint
from cluster.engines.dialects.registry import DEFINED_FIELDS, DIALECT_ADAPTERS, is_neutral
from cluster.protocol.snapshot import Replica
from serve_app.common.replica_errors import broken_off

_STATELESS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty", "repeat_penalty", "logit_bias"),
    *("allowed_token_ids", "ignore_eos", "stop_token_ids", "skip_special_tokens", "chat_template_kwargs"),
    *("reasoning_effort", "include_reasoning", "verbosity", "tool_choice", "parallel_tool_calls", "top_logprobs"),
    *("messages", "prompt", "n", "seed", "tools", "stop", "logprobs"),  # `can_continue` looks at these more closely.
}
"""Any other field may treat generated tokens differently from the prompt, of which they would become a part.

A constraint would start over, a penalty or a sampler with state looks only at generated tokens, and a field that
shapes the prompt, such as `echo` or `suffix`, would take the answer for prompt.
"""
_FOR_THE_TEMPLATE = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "add_generation_prompt"),
    *("reasoning_effort", "include_reasoning", "verbosity", "logprobs", "top_logprobs"),
)
"""A chat that is continued from its token ids is sent as a completion, without these fields."""
_MOST_STOPS, _LONGEST_STOP = 16, 256


def can_continue(endpoint: Endpoint, body: Json, stops: list[str]) -> bool:
    """Says whether a request for one sequence can be continued without changing its answer."""
    others = (body.keys() & DEFINED_FIELDS[endpoint]) - _STATELESS
    return not (
        any(body[name] is not None and not is_neutral(name, body[name]) for name in others)
        # The random state that follows from a seed would be lost.
        or (body.get("seed") is not None and body.get("temperature") != 0)
        # The answer may stop inside a tool call.
        or (body.get("tools") and body.get("tool_choice") != "none")
        # Log probabilities would differ at the seam.
        or (body.get("logprobs") is not None and body["logprobs"] is not False)
        # Engines disagree on where an answer begins after a last message of the assistant.
        or (endpoint == "chat/completions" and body["messages"][-1]["role"] == "assistant")
        or (stops and not _can_match(stops, body))
    )


def _can_match(stops: list[str], body: Json) -> bool:
    """Says whether the gateway can match these stop strings as the engine does. They must be few and short."""
    # Asked to keep a stop string in its text, vLLM keeps a stop token too, unless that is special and skipped.
    shows_stop_token = body.get("stop_token_ids") or body.get("skip_special_tokens") is False
    return len(stops) <= _MOST_STOPS and all(0 < len(stop) <= _LONGEST_STOP for stop in stops) and not shows_stop_token


class StopMatcher:
    """Matches stop strings in the gateway, since a replica cannot see one that began in an earlier attempt."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.is_met = False

    def read(self, text: str, *, is_last: bool) -> str:
        """Returns the text that may go out: nothing from a stop string on, nor an ending that may yet become one."""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_met = True
            return text[: min(found)]
        end = len(text) if is_last else min(_start_of_unfinished(stop, text) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _start_of_unfinished(stop: str, text: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))


class Transcript:
    """Keeps what an answer has said so far, asks for the rest, and joins the chunks of its attempts into one stream.

    It takes tokens in only together with their text. Any after that are part of a character, and are generated again.
    """

    def __init__(self, endpoint: Endpoint, stops: list[str], *, has_media: bool) -> None:
        self.tokens = 0
        self.is_finished = False
        self.is_plain = True
        """The answer holds nothing but text. Reasoning, for one, cannot be put back into a template."""
        self.has_met_stop = False
        self.repeated = 0
        """The tokens at the start of this attempt that only said the trimmed white space again."""
        self._endpoint = endpoint
        self._has_media = has_media
        self._stops = StopMatcher(stops) if stops else None
        self._texts: list[str] = []
        self._first_chunk: Json = {}
        self._is_later_attempt = False
        self._earlier_tokens = 0
        self._ids: list[int] = []
        """The token ids of this attempt: those of its prompt, and then those that it generated."""
        self._prompt_length = 0
        self._ends_on_a_character = True
        self._tokenizer: str | None = None
        self._trimmed = 0
        """Characters of white space that the client has, and that this attempt may begin by saying again."""

    def begin_attempt(self, body: Json, replica: Replica) -> Endpoint:
        """Changes the `body` of the whole request into one for the rest of the answer, and returns where it goes."""
        adapter = DIALECT_ADAPTERS[replica.dialect]
        body |= adapter.continuation_fields(has_stops=self._stops is not None, has_media=self._has_media)
        # What a provider makes of token ids is known to itself alone.
        tokenizer = (replica.id if replica.is_provider else replica.weights) if adapter.streams_token_ids else None
        ids = self._ids_so_far() if self.tokens and tokenizer and tokenizer == self._tokenizer else []
        if "max_tokens" in body:
            body["max_tokens"] = max(1, body["max_tokens"] - self.tokens)
        elif not replica.context:
            ids = []  # Token ids go as a completion, which ends after 16 tokens unless it has a limit.
        self._is_later_attempt, self._earlier_tokens = bool(self._first_chunk), self.tokens
        self._ids, self._prompt_length, self._tokenizer = ids, len(ids), tokenizer
        self._ends_on_a_character, self._trimmed, self.repeated = True, 0, 0
        if not ids:
            body |= self._prompt_with_text(body, adapter) if self.tokens else {}
            return self._endpoint
        for name in _FOR_THE_TEMPLATE:
            body.pop(name, None)
        body["prompt"] = ids
        if context := replica.context:
            body["max_tokens"] = max(1, min(body.get("max_tokens", context), context - len(ids)))
        return "completions"

    def read(self, chunk: Json, attempt_tokens: int) -> Json | None:
        """Takes in a chunk, by which this attempt has `attempt_tokens`. Returns the chunk for the client, if any."""
        choice = chunk["choices"][0]
        if prompt_ids := chunk.pop("prompt_token_ids", None) or choice.pop("prompt_token_ids", None):
            self._ids, self._prompt_length = prompt_ids, len(prompt_ids)
        self._ids += (ids := choice.pop("token_ids", None) or ())
        holder, name = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        if (text := holder.get(name) or "") and self._trimmed:
            text = holder[name] = self._without_repeat(text, attempt_tokens)
        if text:
            self._texts.append(text)
            self.tokens = self._earlier_tokens + attempt_tokens - self.repeated
            self._ends_on_a_character = len(ids) == 1  # The last of several tokens may be part of the next character.
        if holder is not choice and (len(holder) > 1 or not text):
            self.is_plain &= not any(value for key, value in holder.items() if key not in ("role", "content"))
        reason = choice.get("finish_reason")
        if self._stops:
            text = holder[name] = self._stops.read(text, is_last=bool(reason))
            if self._stops.is_met:
                self.has_met_stop = True
                reason = choice["finish_reason"] = "stop"
        self.is_finished |= bool(reason)
        if not self._is_later_attempt:
            self._first_chunk = self._first_chunk or chunk
            return chunk
        if self.is_plain:
            return self._chunk(text, reason) if text or reason else None
        return chunk | {key: self._first_chunk[key] for key in ("id", "created") if key in self._first_chunk}

    def last_chunk(self) -> Json:
        """Ends an answer that has all the tokens that it may have, but was broken off before it said so."""
        self.is_finished = True
        return self._chunk(self._stops.read("", is_last=True) if self._stops else "", "length")

    def _ids_so_far(self) -> list[int]:
        """Returns the ids of the prompt and the answer, or none unless they are known and match the text exactly."""
        length = self._prompt_length + self.repeated + self.tokens - self._earlier_tokens
        is_whole = self._prompt_length and len(self._ids) >= length and self._ends_on_a_character
        return self._ids[:length] if is_whole and not self._has_media else []

    def _prompt_with_text(self, body: Json, adapter: DialectAdapter) -> Json:
        """The prompt is JSON bytes, so the answer so far goes in before their closing bracket or quote."""
        text = "".join(self._texts)
        if messages := body.get("messages"):
            sent = text.rstrip() if adapter.trims_continued_message else text
            self._trimmed = len(text) - len(sent)
            messages = b"%b,%b]" % (messages[:-1], orjson.dumps({"role": "assistant", "content": sent}))
            return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        prompt, said = body["prompt"], orjson.dumps(text)
        if prompt.startswith(b'"'):
            return {"prompt": prompt[:-1] + said[1:]}
        if adapter.takes_mixed_prompt:
            return {"prompt": b"%b,%b]" % (prompt[:-1], said)}
        raise broken_off()

    def _without_repeat(self, text: str, attempt_tokens: int) -> str:
        """Leaves out the white space that was trimmed from the prompt, if the model says it again."""
        rest = text[: self._trimmed].lstrip() + text[self._trimmed :]
        self._trimmed, self.repeated = (0, self.repeated) if rest else (self._trimmed - len(text), attempt_tokens)
        return rest

    def _chunk(self, text: str, finish_reason: str | None) -> Json:
        """Makes a chunk in the form of the first attempt's, whichever endpoint the text came from."""
        said = {"text": text} if self._endpoint == "completions" else {"delta": {"content": text}}
        return self._first_chunk | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]}
