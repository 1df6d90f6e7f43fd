"""Asks a replica for the rest of an answer that was preempted or broke off, and checks that it took up the thread.

The answer so far becomes a part of the next prompt. Engines parse reasoning and tool calls only in a chat, and not
every version, template and parser can begin in the middle of one. So there are several ways to ask. One that the
replica refuses or misreads is given up, before the client sees any of its answer, for the next. If none is left and the
client has seen only reasoning, the answer begins again.
"""

from dataclasses import dataclass, field
from typing import Literal

import orjson

from cluster.common.chunks import Json
from cluster.engines.dialects.adapter import Endpoint
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica
from serve_app.common.replica_errors import broken_off
from serve_app.common.streams import TokenCounter
from serve_app.pipeline.request import GenerationRequest

REASONING, CONTENT = "reasoning_content", "content"

_Way = Literal["ids in a completion", "ids in a chat", "text"]
_FOR_THE_TEMPLATE = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "add_generation_prompt"),
    *("reasoning_effort", "include_reasoning", "thinking_token_budget", "verbosity", "logprobs", "top_logprobs"),
)
"""A chat that is continued as a completion is sent without these fields."""


@dataclass(slots=True)
class Checkpoint:
    """A place in an answer up to which its token ids and its text say exactly the same."""

    ids: list[int]
    """The ids of an attempt's prompt and answer, of which the first `length` count."""
    length: int
    replica: Replica
    tokens: int
    pieces: int


@dataclass
class AnswerSoFar:
    """The reasoning and the content that have been passed on. Nothing that was held back is a part of it."""

    pieces: list[tuple[str, str]] = field(default_factory=list)
    """Each piece is the name of a delta's field, and its text."""
    tokens: int = 0
    checkpoint: Checkpoint | None = None
    can_parse_rest: bool = True
    """The replica's parser for this model can begin in the middle of an answer."""
    is_safe_to_preempt: bool = True

    def text(self, name: str, start: int = 0) -> str:
        return "".join(text for of, text in self.pieces[start:] if of == name)


class Continuation:
    """Prepares each attempt after the first, and reads how that begins."""

    def __init__(self, request: GenerationRequest, so_far: AnswerSoFar) -> None:
        self._request, self._so_far = request, so_far
        self._given_up: set[_Way] = set()
        self._unproven: _Way | None = None
        """The way of this attempt, until its answer has shown that it works."""
        self._least_input_tokens = 0
        """A shorter prompt lacks the answer so far. An older engine ignores ids, and a template may drop reasoning."""
        self._ahead: dict[str, str] = {}
        """What the client has of each field beyond the answer so far, since that has gone back to an earlier place."""
        self._said_again = ""
        self._trimmed = 0
        """Characters of white space that the client has, and that this attempt may begin by saying again."""
        self.repeated = 0
        """The tokens at the start of this attempt that only said the trimmed white space again."""

    def is_possible_on(self, replica: Replica) -> bool:
        return self._way_on(replica) is not None

    def begin_again(self) -> bool:
        """Goes back to the start, unless the client has content, which another answer would contradict."""
        if self._so_far.text(CONTENT).strip():
            return False
        self._go_back(None)
        return True

    def ask_for_rest(self, body: Json, replica: Replica, input_tokens: int) -> Endpoint:
        """Changes the `body` of the whole request into one for the rest of the answer, and returns where it goes."""
        so_far, way, ids = self._so_far, self._way_on(replica), list[int]()
        self._unproven, self._least_input_tokens, self._said_again, self._trimmed, self.repeated = way, 0, "", 0, 0
        if way == "text":
            body |= self._prompt_with_text(body, replica)
            if so_far.text(REASONING):  # Text is tokenized anew, so its count is not exact.
                self._least_input_tokens = input_tokens + so_far.tokens // 2
        elif way and (checkpoint := so_far.checkpoint):
            self._go_back(checkpoint)
            ids = checkpoint.ids[: checkpoint.length]
        if "max_tokens" in body:
            body["max_tokens"] = max(1, body["max_tokens"] - so_far.tokens)
        if way == "ids in a chat":
            body |= DIALECT_ADAPTERS[replica.dialect].chat_from_ids(ids)
            self._least_input_tokens = len(ids)
        if way != "ids in a completion":
            return self._request.endpoint
        for name in _FOR_THE_TEMPLATE:
            body.pop(name, None)
        body["prompt"] = ids
        if context := replica.context:
            body["max_tokens"] = max(1, min(body.get("max_tokens", context), context - len(ids)))
        return "completions"

    def give_up_way(self) -> bool:
        """Rules out this attempt's way, and says whether there was one that could be at fault."""
        way, self._unproven = self._unproven, None
        self._given_up |= {way} if way else set()
        self._so_far.is_safe_to_preempt &= way != "text"  # That is the last way for content.
        return way is not None

    def read(self, delta: Json, counter: TokenCounter) -> None:
        """Takes out of a delta what only the first attempt may say, and raises if the replica has lost the thread."""
        delta.pop("role", None)
        if self._unproven and self._has_misread(delta, counter):
            self.give_up_way()
            raise broken_off()
        if any(delta.values()):
            self._unproven = None
        if self._trimmed and (text := delta.get(CONTENT)):
            delta[CONTENT] = rest = text[: self._trimmed].lstrip() + text[self._trimmed :]
            self._trimmed, self.repeated = (0, self.repeated) if rest else (self._trimmed - len(text), counter.longest)

    def unseen(self, name: str, text: str) -> str:
        """Leaves out what the client already has. Reasoning that takes another course gets a new paragraph."""
        ahead = self._ahead.pop(name, "")
        if text.startswith(ahead):
            return text[len(ahead) :]
        if ahead.startswith(text):
            self._ahead[name], self._said_again = ahead[len(text) :], self._said_again + text
            return ""
        return f"\n\n{self._said_again}{text}" if name == REASONING else text

    def _way_on(self, replica: Replica) -> _Way | None:
        """Returns the best way that is left, or None if the replica has none or there is nothing to continue."""
        request, so_far, adapter = self._request, self._so_far, DIALECT_ADAPTERS[replica.dialect]
        if not (so_far.tokens and replica.weights_id):
            return None
        ways: list[_Way] = []
        checkpoint, content = so_far.checkpoint, so_far.text(CONTENT)
        if checkpoint and _share_ids(checkpoint.replica, replica) and self._can_go_back_to(checkpoint):
            if request.has_tools or so_far.pieces[checkpoint.pieces - 1][0] == REASONING:
                ways += ["ids in a chat"] * so_far.can_parse_rest
            elif request.max_tokens or replica.context:  # A completion ends after 16 tokens unless it has a limit.
                ways.append("ids in a completion")
        if so_far.pieces[-1][0] == REASONING:
            takes_text = adapter.continues_reasoning and not content and not request.has_grammar
        elif request.endpoint == "completions":
            takes_text = adapter.takes_mixed_prompt or not request.has_token_ids
        else:
            takes_text = bool(content.strip()) or not adapter.trims_continued_message
        if takes_text and so_far.can_parse_rest:
            # A parser keeps back the end of a token that may begin a call, and after that token's id it would miss the
            # call. Models that reason have a token of its own for that, and their templates may drop their reasoning.
            ways.insert(0 if request.has_tools and not so_far.text(REASONING) else len(ways), "text")
        return next((way for way in ways if way not in self._given_up), None)

    def _can_go_back_to(self, checkpoint: Checkpoint) -> bool:
        """Reasoning may be said anew, and so may white space beside reasoning or a call."""
        content = self._so_far.text(CONTENT, checkpoint.pieces)
        return not (content.strip() if self._request.has_tools or self._so_far.text(REASONING) else content)

    def _go_back(self, checkpoint: Checkpoint | None) -> None:
        so_far, (tokens, pieces) = self._so_far, (checkpoint.tokens, checkpoint.pieces) if checkpoint else (0, 0)
        self._ahead = {name: so_far.text(name, pieces) + self._ahead.get(name, "") for name in (REASONING, CONTENT)}
        so_far.tokens, so_far.checkpoint = tokens, checkpoint
        del so_far.pieces[pieces:]

    def _prompt_with_text(self, body: Json, replica: Replica) -> Json:
        """The prompt is JSON bytes, so the answer so far goes in before their closing bracket or quote."""
        text = self._so_far.text(CONTENT)
        if self._request.endpoint == "completions":
            prompt, said = body["prompt"], orjson.dumps(text)
            return {
                "prompt": b"%b,%b]" % (prompt[:-1], said) if self._request.has_token_ids else prompt[:-1] + said[1:]
            }
        adapter = DIALECT_ADAPTERS[replica.dialect]
        sent = text.rstrip() if adapter.trims_continued_message else text
        self._trimmed, message = len(text) - len(sent), {"role": "assistant", "content": sent}
        if reasoning := self._so_far.text(REASONING):
            message[adapter.reasoning_name] = reasoning
        messages = b"%b,%b]" % (body["messages"][:-1], orjson.dumps(message))
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    def _has_misread(self, delta: Json, counter: TokenCounter) -> bool:
        """Judges an attempt's deltas, up to the first that says anything."""
        if 0 < counter.whole_input < self._least_input_tokens:
            return True
        if self._so_far.pieces[-1][0] == CONTENT:
            return bool(delta.get(REASONING))
        # Markup ends reasoning, so content cannot be the very next token.
        return bool(delta.get(CONTENT)) and not delta.get(REASONING) and counter.longest == 1


def _share_ids(one: Replica, other: Replica) -> bool:
    """Says whether both take the same token ids. What a provider makes of ids is known to itself alone."""
    tokenizers = {replica.id if replica.is_provider else replica.weights_id for replica in (one, other)}
    return len(tokenizers) == 1 and DIALECT_ADAPTERS[other.dialect].streams_token_ids
