"""The process in which one tokenizer counts. `tokenizer_pool.py` runs this file, which imports nothing of Slotbook.

Each message on its input is a line with a length, and then so many bytes. The first is a tokenizer.json, before which
may come the settings of its chat template and a zero byte. The others are texts, or requests' bodies if their line
says `body`. It answers each with a line that holds a count, and ends when its input does, and so with its gateway.
"""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def _renderer(template: str) -> Callable[..., str]:
    """Compiles a template as transformers does. It is a stranger's program, so it runs in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals["strftime_now"] = time.strftime
    return environment.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template)).render


def _chat_text(body: Any, settings: Any) -> str:
    """Gives the template what an engine would: text in place of its parts, and calls' arguments as objects."""
    for message in body["messages"]:
        content = message.get("content") or ""
        message["content"] = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        if reasoning := message.get("reasoning"):
            message["reasoning_content"] = reasoning
        for function in (call["function"] for call in message.get("tool_calls") or ()):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    given = {name: body[name] for name in ("messages", "tools", "documents", "add_generation_prompt") if name in body}
    variables = settings["tokens"] | {"add_generation_prompt": True} | body.get("chat_template_kwargs", {}) | given
    return _renderer(settings["template"])(variables)


def _count_body(tokenizer: Any, settings: Any, body: Any) -> int:
    if "messages" in body:
        inputs: Any = _chat_text(body, settings)
    elif "query" in body:
        inputs = [(body["query"], document) for document in body["documents"]]
    else:
        inputs = body.get("prompt") or body["input"]
    inputs = [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs
    texts = [one for one in inputs if not isinstance(one, list)]
    adds_special = body.get("add_special_tokens", "messages" not in body)
    encoded = tokenizer.encode_batch_fast(texts, add_special_tokens=adds_special)
    lengths = map(len, [*encoded, *(one for one in inputs if isinstance(one, list))])
    return sum(min(length, body.get("longest", length)) for length in lengths)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches this process too, while its gateway still drains.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from tokenizers import Tokenizer

    source = sys.stdin.buffer
    messages = ((source.read(int(line.split()[0])), b"body" in line) for line in source)
    written, _, definition = next(messages)[0].rpartition(b"\0")
    tokenizer, settings = Tokenizer.from_buffer(definition), json.loads(written or b"{}")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    print(0, flush=True)
    for message, is_body in messages:
        if not is_body:
            (encoding,) = tokenizer.encode_batch_fast([message.decode(errors="ignore")], add_special_tokens=False)
            print(len(encoding), flush=True)
            continue
        try:
            print(_count_body(tokenizer, settings, json.loads(message)), flush=True)
        except Exception:  # A template may raise anything, and the prompt is then estimated.
            print(0, flush=True)


if __name__ == "__main__":
    main()
