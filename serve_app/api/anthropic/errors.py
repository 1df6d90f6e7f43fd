"""Puts refusals in Anthropic's shape, statuses and words, by which its clients decide what to do next."""

import re

import orjson
from starlette.responses import Response

from cluster.common import errors
from cluster.common.chunks import Json
from cluster.common.logs import REQUEST_ID
from serve_app.common.errors import error_response as openai_error_response
from serve_app.common.errors import status_of
from serve_app.pipeline.request import GenerationRequest

_OWN_STATUSES: dict[type[errors.Refusal], int] = {errors.OutOfFunds: 402, errors.Abandoned: 504, errors.Busy: 529}
_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_ABOUT_IMAGES = re.compile(r"image|multi-?modal|\bvision\b", re.IGNORECASE)
_ABOUT_EFFORT = re.compile(r"reasoning[_ .]?effort", re.IGNORECASE)


def _status(refusal: errors.Refusal) -> int:
    return next((status for kind, status in _OWN_STATUSES.items() if isinstance(refusal, kind)), status_of(refusal))


def error_body(refusal: errors.Refusal) -> Json:
    status = _status(refusal)
    kind = _TYPES.get(status) or ("invalid_request_error" if status < 500 else "api_error")
    error = {**refusal.details, "type": kind, "message": refusal.message, "code": refusal.code}
    return {"type": "error", "error": error, "request_id": REQUEST_ID.get()}


def error_response(refusal: errors.Refusal) -> Response:
    """Anthropic's clients heed the same advice on retries as OpenAI's."""
    headers = openai_error_response(refusal).headers
    del headers["content-length"]
    return Response(orjson.dumps(error_body(refusal)), _status(refusal), {**headers, **request_id_header()})


def request_id_header() -> dict[str, str]:
    return {"request-id": REQUEST_ID.get()}


def reworded(refusal: errors.Refusal, request: GenerationRequest, context: int) -> errors.Refusal:
    """Uses Anthropic's words where Claude Code acts on them. On any others, its conversation could not go on."""
    if not isinstance(refusal, errors.Invalid):
        return refusal
    if refusal.code == "context_length_exceeded":  # It compacts the conversation.
        context = refusal.details.get("max_model_len", context)
        counted = refusal.details.get("prompt_tokens", 0)  # vLLM stops counting one token past its context.
        tokens = counted if counted > context + 1 else max(request.input_tokens, context + 1)
        message = f"prompt is too long: {tokens} tokens > {context} maximum"
    elif request.media and _ABOUT_IMAGES.search(refusal.message):  # It takes the image out.
        message = f"Could not process image: {refusal.message}"
    elif _ABOUT_EFFORT.search(f"{refusal.param} {refusal.message}"):  # It asks again without.
        message = f"This model does not support the effort parameter. Its server said: {refusal.message}"
    elif refusal.param in ("add_generation_prompt", "continue_final_message"):
        message = "messages: this model's server cannot go on from a prefill. End with a user message."
    else:
        return refusal
    return errors.Invalid(refusal.code, message, details=refusal.details, headers=refusal.headers)
