"""Which requests can be stopped and continued faithfully, and what a replica is asked for the rest of one."""

from cluster.chunks import Json
from cluster.ledger.messages import Replica
from serve_app.inference.relay import broken_off
from serve_app.inference.request import Endpoint, Request
from serve_app.inference.transcript import Transcript

_WITH_STATE = (
    *("grammar", "json_schema", "structured_outputs", "frequency_penalty", "presence_penalty", "min_tokens"),
    *("echo", "suffix", "include_stop_str_in_output", "continue_final_message"),
)
"""These treat what was generated differently from the prompt, of which it would become a part."""
_FOR_THE_TEMPLATE = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "add_generation_prompt"),
    *("reasoning_effort", "include_reasoning", "verbosity", "logprobs", "top_logprobs"),
)
_MOST_STOPS, _LONGEST_STOP = 16, 256


def can_continue(request: Request) -> bool:
    body = request.body
    return not (
        request.sequences > 1
        or any(map(body.get, _WITH_STATE))
        or (body.get("seed") is not None and body.get("temperature") != 0)
        or (body.get("tools") and body.get("tool_choice") != "none")
        or body.get("response_format") not in (None, {"type": "text"})
        or (body.get("logprobs") is not None and body["logprobs"] is not False)
        or body.get("add_generation_prompt") is False
        or (request.endpoint == "chat/completions" and body["messages"][-1]["role"] == "assistant")
        or (body.get("stop") and not _can_match_stops(request))
    )


def stops_of(request: Request) -> list[str]:
    stop = request.body.get("stop")
    return stop if isinstance(stop, list) else [stop] if stop else []


def piece(request: Request, fields: Json, transcript: Transcript, replica: Replica) -> Endpoint:
    """Changes the `fields` of the whole request into those of its next piece, and returns where they go."""
    if replica.dialect == "vllm":
        fields["return_token_ids"] = not request.has_media
        if fields.get("stop"):
            fields["include_stop_str_in_output"] = True  # else its text lags behind its tokens
    ids = transcript.ids_for(replica) if transcript.tokens and not request.has_media else None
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
    elif transcript.tokens:
        fields |= _with_text(request, transcript.text, replica)
    transcript.begin_piece(replica, ids)
    return "completions" if ids else request.endpoint


def _with_text(request: Request, text: str, replica: Replica) -> Json:
    if request.endpoint == "chat/completions":
        messages = [*request.body["messages"], {"role": "assistant", "content": text}]
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    prompt = request.body["prompt"]
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        (prompt,) = prompt
    if isinstance(prompt, str):
        return {"prompt": prompt + text}
    if replica.dialect == "llamacpp":
        return {"prompt": [*prompt, text]}
    raise broken_off()


def _can_match_stops(request: Request) -> bool:
    """Asked to keep a stop string in its text, vLLM keeps a stop token too, unless that is special and skipped."""
    stops, body = stops_of(request), request.body
    shows_stop_token = body.get("stop_token_ids") or body.get("skip_special_tokens") is False
    are_plain = all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops)
    return are_plain and len(stops) <= _MOST_STOPS and not shows_stop_token
