"""The ways in which a replica fails, and the refusal that its client gets for each."""

import re
from contextlib import suppress

import aiohttp
import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Busy, Invalid, Refusal, ReplicaFailed
from cluster.common.text import one_line
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica
from serve_app.common.upstream_response import UpstreamResponse

CONNECTION_ERRORS = (aiohttp.ClientError, OSError)
"""A connection raises these when it cannot be made or breaks."""
UNSENT_ERRORS = (aiohttp.ClientConnectorError, ConnectionRefusedError)
"""These are the ones that it raises before anything was sent."""
FORMAT_ERRORS = (ValueError, TypeError, LookupError, AttributeError)
"""Reading an answer raises these when it is not in OpenAI's form."""

_LONGEST_ERROR_BYTES = 64 * 1024
_CODE = re.compile(r"[\w.:-]{1,64}")
_STATUS_BY_NAME = {
    **dict.fromkeys(("invalid_request_error", "BadRequestError", "content_filter", "content_policy_violation"), 400),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "insufficient_quota"), 429),
}
"""An error in the middle of a stream has no status, so its code or type stands for one."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    """In a pattern, `#` stands for the number to find."""
    return re.compile("|".join(patterns).replace("#", r"\b(\d{1,9})\b"), re.IGNORECASE)


# These are the words of each release of vLLM, of llama.cpp, SGLang and TGI, and of the large providers.
_TOO_LONG = _any_of(
    "context[ _](length|limit)|context window|window_exceeded|maximum (model|prompt) length",
    "context[ _]size(?! has been exceeded)",  # With those words, llama.cpp says that its slots' shared cache is full.
    "(prompt|input) is too long|input token count|range of input length|model token limit",
    "reduce the length of the messages|`inputs` (tokens|must have less)|too large to process",
)
_QUOTED_INPUT = re.compile(r"""['"]input['"]:|input_value=""")
"""Pydantic's errors go on to quote the request, and a prompt may hold any words."""
_NUMBERS = {
    "max_model_len": _any_of(
        r"maximum (?:context|model|prompt) length (?:is|of) #|(?:context size|context length|allowed) \(#",
        r"# maximum|limit(?: of| is|:) #(?! \+)|\+ \d+ > #|must be <= #|less than # tokens|should be \[1, #",
    ),
    "prompt_tokens": _any_of(
        r"(?<!bound for )# input tokens|# (?:tokens )?(?:in|from) (?:the|your) (?:input )?(?:messages|prompt)",
        r"(?:request|input|input length|count) \(#|\(length #|too long: #|(?:contains|resulted in) # tokens",
        r"# `inputs` tokens|Given: #|limit: # \+|current length is #",
    ),
}


class ReplicaNotReady(ReplicaFailed):
    """The replica has answered 503, as a server does while it starts."""


def broken_off() -> ReplicaFailed:
    return ReplicaFailed("replica_failed", "The replica broke off its answer. Send the request again.")


async def read_refusal(answer: UpstreamResponse, replica: Replica) -> Refusal:
    """Reads the body of an answer whose status is not 200, and returns the refusal that it stands for."""
    content, error = b"", None
    while len(content) < _LONGEST_ERROR_BYTES and (data := await answer.read()):
        content += data
    with suppress(*FORMAT_ERRORS):
        body = orjson.loads(content)
        body = body[0] if isinstance(body, list) else body
        error = body if isinstance(body.get("error"), str | None) else body["error"]
    refusal = refusal_for(answer.status, error, replica)
    if isinstance(refusal, Busy) and re.fullmatch("[1-9][0-9]{0,3}", wait_s := answer.headers.get("retry-after", "")):
        refusal.headers = {"retry-after": wait_s}
    return refusal


def refusal_for(status: object, error: object, replica: Replica) -> Refusal:
    """Turns an error that a replica reported, as a status or in the middle of a stream, into a refusal."""
    error = error if isinstance(error, dict) else {"message": error}
    cause = f"HTTP {status}" if isinstance(status, int) else "it reported an error during its answer"
    message = str(error.get("message") or error.get("detail") or error.get("error") or cause)[:2000]
    message = one_line(message) if replica.is_untrusted else message
    code, kind = _name(error.get("code")), _name(error.get("type") or error.get("status"))
    if not isinstance(status, int):
        status = _STATUS_BY_NAME.get(code) or _STATUS_BY_NAME.get(kind)
    details: Json = {"provider_code": code or kind} if replica.is_provider and (code or kind) else {}
    own_words = _QUOTED_INPUT.split(message)[0]
    if status in (None, 400, 413, 422, 500) and _TOO_LONG.search(f"{code} {kind} {own_words}"):
        return _too_long(message, error, details)
    if status in (400, 413, 422) or DIALECT_ADAPTERS[replica.dialect].is_client_error(message):
        return Invalid(code or "invalid_request", message, param=_param(error), details=details)
    # What a provider says of other failures can quote the operator's key or account, so only its code is passed on.
    named = f" ({code or kind})" if details else ""
    if status == 429:
        return Busy("provider_busy", f"The provider is over its rate limit{named}. Try again shortly.", details=details)
    if status == 404 and replica.is_provider:
        message = f"The provider has no such model or route{named}. The operator should check its served_name."
    else:
        message = f"The replica failed: {f'{cause}{named}.' if replica.is_provider else message}"
    return (ReplicaNotReady if status == 503 else ReplicaFailed)("replica_failed", message, details=details)


def _too_long(message: str, error: Json, details: Json) -> Invalid:
    """Uses OpenAI's and vLLM's words, by which agents know that they must shorten their conversation."""
    for name, llamacpp_name in (("max_model_len", "n_ctx"), ("prompt_tokens", "n_prompt_tokens")):
        if type(number := error.get(llamacpp_name)) is int:
            details[name] = number
        elif found := _NUMBERS[name].search(message):
            details[name] = int(found[found.lastindex or 0])
    context, prompt = details.get("max_model_len"), details.get("prompt_tokens")
    if not context:
        message = f"The prompt exceeds this model's maximum context length. Its server says: {message}"
    elif "maximum context length is" not in message:
        size = f"contains {prompt} input tokens" if prompt else "is longer"
        message = f"This model's maximum context length is {context} tokens. However, your prompt {size}. Shorten it."
    return Invalid("context_length_exceeded", message, param=_param(error), details=details)


def _name(code: object) -> str:
    return code if isinstance(code, str) and _CODE.fullmatch(code) else ""


def _param(error: Json) -> str | None:
    return param[:200] if isinstance(param := error.get("param"), str) else None
