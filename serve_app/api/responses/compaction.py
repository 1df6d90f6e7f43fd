"""/v1/responses/compact has the model summarise a conversation, and gives items that can be sent in its place."""

import time
from dataclasses import dataclass

from pydantic import SkipValidation

from cluster.common.chunks import Json
from cluster.common.errors import Invalid, ReplicaFailed
from serve_app.api.responses.opaque import to_opaque
from serve_app.api.responses.replies import WholeResponse
from serve_app.api.responses.translation import input_items
from serve_app.common.bodies import EncodedList, StrictModel, send_json
from serve_app.common.errors import invalid_value

COMPACT_PATH = "/v1/responses/compact"

_TASK = (
    "Summarise the conversation so far. Your summary will replace it, so keep the user's requests, the facts and "
    "decisions, what tools returned that still matters, and what remains to be done. Answer with the summary alone."
)
_HEADING = "This is a summary of the conversation so far:"


class CompactRequest(StrictModel):
    model: str
    input: SkipValidation[str | list[Json] | None] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    prompt_cache_key: str | None = None


def asking_for_a_summary(body: Json, earlier: list[Json]) -> Json:
    """Returns the request to /v1/responses whose answer is the summary."""
    if not (items := input_items(body.get("input"))) and not earlier:
        raise invalid_value("input", "give at least one message.")
    asked = {"input": [*items, {"role": "user", "content": _TASK}], "tool_choice": "none"}
    return body | asked | {"store": False, "stream": False, "background": False}


def standing_messages(items: list[Json], response_id: str) -> EncodedList:
    """Returns the system's and the developer's messages, which stay as they are. They must have been checked."""
    messages = []
    for index, item in enumerate(items):
        if item.get("type") in (None, "message") and item["role"] in ("system", "developer"):
            content = item["content"]
            parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
            head = {"id": f"msg_{response_id.removeprefix('resp_')}{index}", "type": "message", "status": "completed"}
            messages.append(head | {"role": item["role"], "content": parts})
    return EncodedList.of(messages)


@dataclass
class CompactedReply(WholeResponse):
    """The client replaces its conversation with the answer, so anything but a whole summary is refused."""

    standing: EncodedList

    async def finish(self, usage: Json) -> None:
        self.builder.finish(usage, int(time.time()))
        response = self.builder.response
        if response["incomplete_details"] == {"reason": "max_output_tokens"}:
            message = "The conversation leaves too few tokens for its summary. Compact an earlier part of it."
            raise Invalid("context_length_exceeded", message, param="input")
        parts = (part for item in response["output"] if item["type"] == "message" for part in item["content"])
        if response["status"] != "completed" or not (
            summary := "".join(part.get("text", "") for part in parts).strip()
        ):
            raise ReplicaFailed("replica_failed", "The model wrote no summary. Send the request again.")
        stem = response["id"].removeprefix("resp_")
        item = {"id": f"cmp_{stem}", "type": "compaction", "encrypted_content": to_opaque(f"{_HEADING}\n\n{summary}")}
        answer = {name: response[name] for name in ("id", "created_at", "usage")}
        output = EncodedList(self.standing + EncodedList.of([item]))
        await send_json(self.send, answer | {"object": "response.compaction", "output": output}, self.headers)
