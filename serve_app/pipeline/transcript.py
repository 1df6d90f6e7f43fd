"""What a generation has said so far, and how the chunks of its pieces become one stream."""

from cluster.common.chunks import Json
from cluster.protocol.snapshot import Replica
from serve_app.pipeline.stops import Stops


class Transcript:
    """It takes tokens in only with their text. Any after that are part of a character, and are generated again."""

    def __init__(self, stops: list[str], *, is_chat: bool) -> None:
        self.tokens = 0
        self.is_finished = False
        self.is_plain = True
        """It has held nothing but text."""
        self._is_chat = is_chat
        self._stops = Stops(stops) if stops else None
        self._texts: list[str] = []
        self._first: Json | None = None
        self._is_later_piece = False
        self._earlier_tokens = 0
        self._ids: list[int] = []
        """Of this piece: its prompt's, and then those generated."""
        self._prompt_length = 0
        self._ends_on_a_character = True
        self._tokenizer: str | None = None
        self._trimmed = 0
        """Characters of white space that the client has, and that this piece may begin by saying again."""
        self.repeated = 0
        """The tokens of this piece that only said those again."""

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def has_stops(self) -> bool:
        return self._stops is not None

    @property
    def has_met_stop(self) -> bool:
        return self._stops is not None and self._stops.is_met

    def ids_for(self, replica: Replica) -> list[int] | None:
        """The prompt and the answer so far, if the replica would read them as they were meant."""
        length = self._prompt_length + self.repeated + self.tokens - self._earlier_tokens
        is_whole = self._prompt_length and len(self._ids) >= length and self._ends_on_a_character
        return (
            self._ids[:length] if is_whole and self._tokenizer and self._tokenizer == _tokenizer_of(replica) else None
        )

    def begin_piece(self, replica: Replica, prompt_ids: list[int] | None) -> None:
        self._is_later_piece, self._earlier_tokens = self._first is not None, self.tokens
        self._ids, self._prompt_length = prompt_ids or [], len(prompt_ids or ())
        self._ends_on_a_character, self._tokenizer = True, _tokenizer_of(replica)
        self._trimmed = self.repeated = 0

    def trim(self) -> str:
        """Returns the text without its closing white space, which is then left out if the next piece repeats it."""
        trimmed = (text := self.text).rstrip()
        self._trimmed = len(text) - len(trimmed)
        return trimmed

    def read(self, chunk: Json, piece_tokens: int) -> Json | None:
        """The chunk for the client, if there is one."""
        choice = chunk["choices"][0]
        if prompt_ids := chunk.pop("prompt_token_ids", None) or choice.pop("prompt_token_ids", None):
            self._ids, self._prompt_length = prompt_ids, len(prompt_ids)
        self._ids += (ids := choice.pop("token_ids", None) or ())
        holder, name = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        if (text := holder.get(name) or "") and self._trimmed:
            text = holder[name] = self._without_repeat(text, piece_tokens)
        if text:
            self._texts.append(text)
            self.tokens = self._earlier_tokens + piece_tokens - self.repeated
            self._ends_on_a_character = len(ids) == 1  # of several, the last may be part of the next one
        if holder is not choice and (len(holder) > 1 or not text):
            self.is_plain &= not any(value for key, value in holder.items() if key not in ("role", "content"))
        reason = choice.get("finish_reason")
        if self._stops:
            text = holder[name] = self._stops.read(text, is_last=bool(reason))
            if self._stops.is_met:
                reason = choice["finish_reason"] = "stop"
        self.is_finished |= bool(reason)
        if self._is_later_piece and self.is_plain:
            return self._chunk(text, reason) if text or reason else None
        self._first = self._first or chunk
        return chunk | _identity(self._first) if self._is_later_piece else chunk

    def last_chunk(self) -> Json:
        """For an answer that has all the tokens that it may have, but was broken off before it said so."""
        self.is_finished = True
        return self._chunk(self._stops.read("", is_last=True) if self._stops else "", "length")

    def _without_repeat(self, text: str, piece_tokens: int) -> str:
        rest = text[: self._trimmed].lstrip() + text[self._trimmed :]
        self._trimmed, self.repeated = (0, self.repeated) if rest else (self._trimmed - len(text), piece_tokens)
        return rest

    def _chunk(self, text: str, finish_reason: str | None) -> Json:
        assert self._first is not None
        said = {"delta": {"content": text}} if self._is_chat else {"text": text}
        return self._first | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]}


def _identity(chunk: Json) -> Json:
    return {key: chunk[key] for key in ("id", "created") if key in chunk}


def _tokenizer_of(replica: Replica) -> str | None:
    """Only vLLM gives ids. What a provider makes of them is known to itself alone."""
    return None if replica.dialect != "vllm" else replica.id if replica.is_provider else replica.weights
