"""What the tests of other people's clients share: the requests that they send, and how they run a program."""

import os
import subprocess

from tests.support.smol import ANSWER_TOKENS, QUESTION, SMOL
from tests.support.waiting import PATIENCE_S

SHAPE = {"context": 1024, "slots": 3, "prices": {"input_mtok": "1", "output_mtok": "2"}}
EMBED = {"task": "embed", "min_replicas": 0, "prices": {"input_mtok": "1"}}
RERANK = EMBED | {"task": "rerank"}
CHAT_MODEL = {"name": "llamacpp", "source": SMOL, **SHAPE}
EMBEDDING_MODEL = {"name": "embed-onnx", "source": "Xenova/all-MiniLM-L6-v2", **EMBED}

GREEDY = {"model": "llamacpp", "temperature": 0}
CHAT = GREEDY | {"messages": [{"role": "user", "content": QUESTION}], "max_completion_tokens": ANSWER_TOKENS}
RESPONSE = GREEDY | {"input": QUESTION, "max_output_tokens": ANSWER_TOKENS}
COUNTING = GREEDY | {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 3}


def run(*command, cwd=None, **env):
    """Runs a program that must succeed, and returns its output."""
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=3 * PATIENCE_S
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
