"""Which requests can be stopped and continued faithfully, and what a replica is asked for the rest of one."""

import orjson

from cluster.common.chunks import Json
from cluster.protocol.snapshot import Replica
from serve_app.pipeline.fields import DEFINED, Endpoint, is_neutral
from serve_app.pipeline.relay import broken_off
from serve_app.pipeline.transcript import Transcript

_STATELESS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty", "repeat_penalty", "logit_bias"),
    *("allowed_token_ids", "ignore_eos", "stop_token_ids", "skip_special_tokens", "chat_template_kwargs"),
    *("reasoning_effort", "include_reasoning", "verbosity", "tool_choice", "parallel_tool_calls", "top_logprobs"),
    *("messages", "prompt", "n", "seed", "tools", "stop", "logprobs"),  # `can_continue` looks at these more closely.
}
"""Any other field may treat what was generated differently from the prompt, of which it would become a part."""
_FOR_THE_TEMPLATE = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "add_generation_prompt"),
    *("reasoning_effort", "include_reasoning", "verbosity", "logprobs", "top_logprobs"),
)
_MOST_STOPS, _LONGEST_STOP = 16, 256


def can_continue(endpoint: Endpoint, body: Json, stops: list[str]) -> bool:
    """Takes the body of a request for one sequence."""
    others = (body.keys() & DEFINED[endpoint]) - _STATELESS
    return not (
        any(body[name] is not None and not is_neutral(name, body[name]) for name in others)
        or (body.get("seed") is not None and body.get("temperature") != 0)
        or (body.get("tools") and body.get("tool_choice") != "none")
        or (body.get("logprobs") is not None and body["logprobs"] is not False)
        or (endpoint == "chat/completions" and body["messages"][-1]["role"] == "assistant")
        or (stops and not _can_match(stops, body))
    )


def piece(endpoint: Endpoint, fields: Json, transcript: Transcript, replica: Replica, *, has_media: bool) -> Endpoint:
    """Changes the `fields` of the whole request into those of its next piece, and returns where they go."""
    if replica.dialect == "vllm":
        fields["return_token_ids"] = not has_media
        if transcript.has_stops:
            fields["include_stop_str_in_output"] = True  # else its text lags behind its tokens
    ids = transcript.ids_for(replica) if transcript.tokens and not has_media else None
    if "max_tokens" in fields:
        fields["max_tokens"] = max(1, fields["max_tokens"] - transcript.tokens)
    elif not replica.context:
        ids = None  # a completion needs a limit, or ends after 16 tokens
    if ids:
        for name in _FOR_THE_TEMPLATE:
            fields.pop(name, None)
        fields["prompt"] = ids
        if context := replica.context:
            fields["max_tokens"] = max(1, min(fields.get("max_tokens", context), context - len(ids)))
    transcript.begin_piece(replica, ids)
    if transcript.tokens and not ids:
        fields |= _with_text(fields, transcript, replica)
    return "completions" if ids else endpoint


def _with_text(fields: Json, transcript: Transcript, replica: Replica) -> Json:
    """The prompt is JSON bytes, so the answer so far goes in before their closing bracket or quote."""
    if messages := fields.get("messages"):
        # Many templates trim a message, and vLLM's model would then say that white space again.
        text = transcript.trim() if replica.dialect == "vllm" else transcript.text
        messages = b"%b,%b]" % (messages[:-1], orjson.dumps({"role": "assistant", "content": text}))
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    prompt, said = fields["prompt"], orjson.dumps(transcript.text)
    if prompt.startswith(b'"'):
        return {"prompt": prompt[:-1] + said[1:]}
    if replica.dialect == "llamacpp":
        return {"prompt": b"%b,%b]" % (prompt[:-1], said)}
    raise broken_off()


def _can_match(stops: list[str], body: Json) -> bool:
    """Asked to keep a stop string in its text, vLLM keeps a stop token too, unless that is special and skipped."""
    shows_stop_token = body.get("stop_token_ids") or body.get("skip_special_tokens") is False
    return len(stops) <= _MOST_STOPS and all(0 < len(stop) <= _LONGEST_STOP for stop in stops) and not shows_stop_token
