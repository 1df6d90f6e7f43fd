"""Writes a tiny Llama model that reasons, says a few words and calls a tool, in the markup of Qwen3.

Its next token follows from the last alone. So real engines run their real templates, parsers and grammars on it, and
an answer that is continued from a wrong place shows.
"""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny_models import write_tiny_model

_TURN, _END = "<|assistant|>", "</s>"
_RECITAL = [
    *(_TURN, "<think>", "\nWe", " need", " the", " weather", ".", "\n", "</think>", "\n\n", "Let", " me", " look", ":"),
    *("<tool_call>", '\n{"name":', ' "weather",', ' "arguments":', ' {"city":', ' "Par', 'is"', "}}\n", "</tool_call>"),
    _END,
]
_SECOND_CHOICES = [("\n\n", '{"city":'), ("</think>", '{"city":'), ('{"city":', ' "Par'), ('is"', "}"), ("}", _END)]
"""A grammar that rules out the recital gets these, which make a JSON object or a call with no text before it."""
_THIRD_CHOICES = [("\n\n", "<tool_call>"), ("</think>", "<tool_call>"), (_TURN, '{"city":')]
_TEMPLATE = r"""
{%- if tools %}{{ '<|system|>Tools:\n' }}{% for tool in tools %}{{ tool | tojson }}{% endfor %}{{ '</s>' }}{% endif %}
{%- for message in messages %}
    {{- '<|' + message.role + '|>' }}
    {%- if message.role == 'assistant' and (loop.last or message.reasoning_content) %}
        {{- '<think>\n' + (message.reasoning_content or '').strip() + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '</s>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>' }}{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""


def write_reciting_model(folder):
    write_tiny_model(folder, max_position_embeddings=1024, rope_scaling=None)
    steps = {30: list(pairwise(_RECITAL)), 20: _SECOND_CHOICES, 10: _THIRD_CHOICES}
    ids = _add_tokens(
        folder / "tokenizer.json", {token for pairs in steps.values() for pair in pairs for token in pair}
    )
    tensors = {name: np.zeros_like(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"][:] = 1
    embeddings, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embeddings[:, -1], head[ids[_END], -1] = 1, 4  # Any other token ends the answer.
    for dimension, (token, number) in enumerate(ids.items()):
        embeddings[number] = np.eye(embeddings.shape[1])[dimension]
        for weight, pairs in steps.items():
            head[[ids[following] for last, following in pairs if last == token], dimension] = weight / 8
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _TEMPLATE}))
    return folder


def _add_tokens(path, texts):
    """Makes a single token of each text, and returns their ids."""
    tokenizer = json.loads(path.read_text())
    added, vocabulary = tokenizer["added_tokens"], tokenizer["model"]["vocab"]
    ids = {text: vocabulary[text] for text in sorted(texts) if text in vocabulary}
    for number, text in enumerate(sorted(texts - ids.keys()), len(vocabulary)):
        added.append(added[0] | {"id": number, "content": text, "special": text == _TURN})
        ids[text] = number
    path.write_text(json.dumps(tokenizer | {"decoder": tokenizer["pre_tokenizer"]["pretokenizers"][-1]}))
    return ids
