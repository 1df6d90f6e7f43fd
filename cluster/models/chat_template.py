"""Reads a model's chat template, and chooses vLLM's tool and reasoning parsers by its markup and the architecture.

The template is searched as text and never run, since it is a stranger's program. A model that no rule knows gets no
parser: a wrong tool parser can stop vLLM from starting, and a wrong reasoning parser takes the answer for reasoning.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cluster.protocol.models import ModelMetadata

_TOOLS = re.compile(r"(?<![\w.'\"])tools\b")
"""Some templates can show an earlier call, or a message's own field of this name, but never the request's tools."""
_DATE = re.compile(r"strftime_now|date_string|datetime")
"""These are the names by which vLLM and llama.cpp give a template today's date. vLLM gives gpt-oss one anyway."""


class _Rule(NamedTuple):
    parser: str | None
    marks: tuple[str, ...] = ()
    """The template holds all of these texts."""
    architecture: str = ""
    """The architecture's name begins with this."""
    prompt: str = ""
    """This pattern matches the start of the template's last part, which opens the assistant's turn."""


_BUILT_IN = {
    "GptOss": ("openai", "openai_gptoss"),
    "DeepseekV32": ("deepseek_v32", "deepseek_v3"),
    "DeepseekV41": ("deepseek_v41", "deepseek_v41"),
    "DeepseekV4": ("deepseek_v4", "deepseek_v4"),
    "KimiK3": ("kimi_k3", "kimi_k3"),
}
"""vLLM writes the prompts of these architectures with code of its own, whatever template they have."""

_DEEPSEEK_TURN, _DEEPSEEK_CALLS = "<｜Assistant｜>", "<｜tool▁calls▁begin｜>"  # noqa: RUF001 (The bars are wide.)
_TOOL_RULES = (
    _Rule("mistral", ("[TOOL_CALLS]",)),
    _Rule("kimi_k2", ("<|tool_calls_section_begin|>",)),
    _Rule("minimax_m2", ("<minimax:tool_call>",)),
    _Rule("minimax_m3", ("<mm:think>",)),
    _Rule("seed_oss", ("<seed:tool_call>",)),
    _Rule("gemma4", ("<|tool_call>",)),
    _Rule("functiongemma", ("<start_function_call>",)),
    _Rule("apertus", ("<|tools_prefix|>",)),
    _Rule("olmo3", ("<function_calls>", "<functions>")),
    # The distilled models have DeepSeek's template, but not the tokens that its parsers need.
    _Rule("deepseek_v3", (_DEEPSEEK_CALLS, "```json"), "Deepseek"),
    _Rule("deepseek_v31", (_DEEPSEEK_CALLS,), "Deepseek"),
    _Rule("glm47", ("<tool_call>", "<arg_key>")),
    _Rule("step3p5", ("<tool_call>", "<function="), "Step3p5"),
    _Rule("qwen3_coder", ("<tool_call>", "<function=")),
    _Rule("lfm2", architecture="Lfm2"),
    _Rule("granite", ("<|start_of_role|>", "<|tool_call|>")),
    _Rule("granite4", ("<|start_of_role|>", "<tool_call>")),
    _Rule("hermes", ("<tool_call>", "arguments")),
    _Rule("llama3_json", ("<|start_header_id|>", '"parameters": ')),
    _Rule("llama4_json", ("<|header_start|>", '"parameters": dictionary')),
    _Rule("llama4_pythonic", ("<|header_start|>",)),
)

_LONGEST_PROMPT_PART = 2000
_ALWAYS_OPENS = r"(?:(?!\bif\b).)*<think>(?!.*</think>)"
_CLOSES_IF_OFF = r".*<think>.*</think>"
_REASONING_RULES = (
    _Rule("mistral", ("[THINK]", "[TOOL_CALLS]")),
    _Rule("kimi_k2", ("<|tool_calls_section_begin|>", "<think>")),
    _Rule("minimax_m2", ("<minimax:tool_call>", "<think>")),
    _Rule("minimax_m3", ("<mm:think>",)),
    _Rule("seed_oss", ("<seed:think>",)),
    _Rule("gemma4", ("<|channel>",)),
    _Rule("glm47", ("[gMASK]", "<arg_key>", "<think>")),
    _Rule(None, ("<arg_key>",)),  # Others that call tools as GLM does each have a parser of their own.
    _Rule("deepseek_v3", (_DEEPSEEK_TURN, "</think>", "thinking")),  # It reasons only when a request asks for that.
    _Rule("deepseek_r1", (_DEEPSEEK_TURN, "</think>")),
    _Rule("deepseek_r1", ("<think>",), "Phi3"),
    _Rule("olmo3", architecture="Olmo", prompt=_ALWAYS_OPENS),
    _Rule("step3p5", architecture="Step3p5", prompt=_ALWAYS_OPENS),
    _Rule("nemotron_v3", ("<function=",), "Nemotron", _CLOSES_IF_OFF),
    # Qwen's Instruct models mention <think> too, but only for earlier answers, and never in the assistant's new turn.
    _Rule("qwen3", prompt=_ALWAYS_OPENS),
    _Rule("qwen3", ("<tool_call>",), prompt=_CLOSES_IF_OFF),
    _Rule("qwen3", architecture="Qwen3", prompt=_CLOSES_IF_OFF),
)


def with_template(metadata: ModelMetadata, template: str) -> ModelMetadata:
    """Adds all that follows from the model's chat template."""
    tool_parser, reasoning_parser = choose_parsers(metadata.architecture, template)
    return replace(
        metadata,
        tool_parser=tool_parser,
        reasoning_parser=reasoning_parser,
        template_has_tools=_TOOLS.search(template) is not None,
        template_has_date=_DATE.search(template) is not None or tool_parser == "openai",
    )


def choose_parsers(architecture: str, template: str) -> tuple[str | None, str | None]:
    """Returns the names of the tool parser and of the reasoning parser. The first rule that fits wins."""
    for family, parsers in _BUILT_IN.items():
        if architecture.startswith(family):
            return parsers
    prompt = "".join(template.rsplit("add_generation_prompt", 1)[1:])[:_LONGEST_PROMPT_PART]

    def first(rules: Sequence[_Rule]) -> str | None:
        fitting = (
            rule.parser
            for rule in rules
            if architecture.startswith(rule.architecture)
            and all(mark in template for mark in rule.marks)
            and re.match(rule.prompt, prompt, re.DOTALL)
        )
        return next(fitting, None)

    return first(_TOOL_RULES) if _TOOLS.search(template) else None, first(_REASONING_RULES)


def gguf_template(settings: Mapping[str, object]) -> str:
    """Returns the template that llama.cpp gives a request with tools, or "" if the GGUF file has none."""
    return str(settings.get("tokenizer.chat_template.tool_use") or settings.get("tokenizer.chat_template", ""))


def read_template(read: Callable[[str], bytes | None]) -> str:
    """Returns the template that a request with tools gets, or "" if there is none. `read` gives a file of the model."""
    if text := read("additional_chat_templates/tool_use.jinja") or read("chat_template.jinja"):
        return text.decode("utf-8-sig")
    for name in ("tokenizer_config.json", "chat_template.json"):
        try:
            settings = {} if (content := read(name)) is None else json.loads(content)
        except ValueError as error:
            raise ValueError(f"{name} is no JSON ({error})") from error
        match settings.get("chat_template"):
            case str(template):
                return template
            case list(named):
                templates = {entry.get("name"): entry.get("template") for entry in named}
                return str(templates.get("tool_use") or templates.get("default") or "")
    return ""
