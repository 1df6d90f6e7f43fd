# ruff: noqa: RUF001 (DeepSeek's tokens have wide bars.)
"""Parsers follow from a model's architecture and template. Each template here has the outline of its family's own."""

import json
from dataclasses import replace

import pytest

from cluster.common.errors import SlotbookError
from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.devices.fit import engine_spec
from cluster.models.chat_template import choose_parsers
from cluster.models.store import ModelStore
from cluster.protocol.engine_choice import parsers_for
from cluster.protocol.verification import engine_keys
from tests.support.builders import engine, gpu
from tests.support.reciting_model import write_reciting_model

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
JSON_CALL = TOOLS + '<|im_start|><tool_call>{"name": "f", "arguments": {}}</tool_call>'
XML_CALL = TOOLS + "<|im_start|><tool_call><function=f><parameter={{ arguments }}></function></tool_call>"
EARLIER_REASONING = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
DEEPSEEK = "<｜Assistant｜><｜tool▁calls▁begin｜>"


def turn(text=""):
    return "{% if add_generation_prompt %}assistant" + text + "{% endif %}"


OPENS = turn("<think>")
SWITCHED = turn("{% if enable_thinking is false %}<think></think>{% endif %}")
OPENS_ON_REQUEST = turn("{% if enable_thinking %}<think>{% endif %}")
FAMILIES = {
    "Qwen 2.5": ("Qwen2", JSON_CALL + turn(), "hermes", None),
    "Qwen3": ("Qwen3", JSON_CALL + EARLIER_REASONING + SWITCHED, "hermes", "qwen3"),
    "Qwen3 Instruct": ("Qwen3", JSON_CALL + EARLIER_REASONING + turn(), "hermes", None),
    "Qwen3 Thinking": ("Qwen3Moe", JSON_CALL + EARLIER_REASONING + OPENS, "hermes", "qwen3"),
    "Qwen3 Coder": ("Qwen3Moe", XML_CALL + turn(), "qwen3_coder", None),
    "Qwen3.5": ("Qwen3_5", XML_CALL + SWITCHED, "qwen3_coder", "qwen3"),
    "reasons only on request": ("Llama", JSON_CALL + OPENS_ON_REQUEST, "hermes", None),
    "SmolLM2": ("Llama", "<|im_start|>" + turn(), None, None),
    "SmolLM3": ("SmolLM3", JSON_CALL + SWITCHED, "hermes", "qwen3"),
    "Llama 3": ("Llama", "<|start_header_id|>" + turn(), None, None),
    "Llama 3.1": ("Llama", TOOLS + '<|start_header_id|>{"name": f, "parameters": {}}', "llama3_json", None),
    "Llama 4": ("Llama4", TOOLS + "<|header_start|><|python_start|>[f(a=1)]", "llama4_pythonic", None),
    "Hermes 4": ("Llama", "<|start_header_id|>" + JSON_CALL + EARLIER_REASONING + turn(), "hermes", None),
    "Mistral": ("Mistral", TOOLS + "[TOOL_CALLS]", "mistral", None),
    "Ministral Reasoning": ("Mistral3", TOOLS + "[THINK][TOOL_CALLS]", "mistral", "mistral"),
    "DeepSeek V3, which shows no tools": ("DeepseekV3", DEEPSEEK + "```json" + turn(), None, None),
    "DeepSeek R1": ("DeepseekV3", TOOLS + DEEPSEEK + "```json</think>" + turn(), "deepseek_v3", "deepseek_r1"),
    "DeepSeek R1 distilled": ("Qwen3", TOOLS + DEEPSEEK + "```json</think>" + OPENS, None, "deepseek_r1"),
    "DeepSeek V3.1": ("DeepseekV3", TOOLS + DEEPSEEK + SWITCHED, "deepseek_v31", "deepseek_v3"),
    "DeepSeek V3.2": ("DeepseekV32", "", "deepseek_v32", "deepseek_v3"),
    "DeepSeek V4.1": ("DeepseekV41", "", "deepseek_v41", "deepseek_v41"),
    "GLM": ("Glm4Moe", TOOLS + "[gMASK]<tool_call><arg_key>{{ arguments }}" + SWITCHED, "glm47", "glm47"),
    "Laguna": ("Laguna", TOOLS + "<tool_call><arg_key>" + SWITCHED, "glm47", None),
    "gpt-oss": ("GptOss", TOOLS, "openai", "openai_gptoss"),
    "Gemma 3": ("Gemma3", "<start_of_turn>" + turn(), None, None),
    "Gemma 4": ("Gemma4", TOOLS + "<|channel><|tool_call>", "gemma4", "gemma4"),
    "Granite 3.3": ("Granite", TOOLS + "<|start_of_role|><|tool_call|><think></think>" + turn(), "granite", None),
    "Granite 4": ("GraniteMoeHybrid", "<|start_of_role|>" + JSON_CALL, "granite4", None),
    "Kimi K2": ("DeepseekV3", TOOLS + "<|tool_calls_section_begin|>", "kimi_k2", None),
    "Kimi K2 Thinking": ("DeepseekV3", TOOLS + "<|tool_calls_section_begin|><think>", "kimi_k2", "kimi_k2"),
    "MiniMax M2": ("MiniMaxM2", TOOLS + "<minimax:tool_call>" + OPENS, "minimax_m2", "minimax_m2"),
    "Phi-4 mini": ("Phi3", "<|tool|>{{ message['tools'] }}" + turn(), None, None),
    "Phi-4 reasoning": ("Phi3", "Answer in <think> and </think>." + turn(), None, "deepseek_r1"),
    "Nemotron 2": ("NemotronH", TOOLS + "<TOOLCALL>" + SWITCHED, None, None),
    "Nemotron 3": ("NemotronH", XML_CALL + SWITCHED, "qwen3_coder", "nemotron_v3"),
    "Olmo 3 Think": ("Olmo3", "<functions><function_calls>" + OPENS, None, "olmo3"),
    "a base model": ("Qwen3", "", None, None),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_its_parsers(family):
    architecture, template, *parsers = FAMILIES[family]
    assert list(choose_parsers(f"{architecture}ForCausalLM", template)) == parsers


@pytest.fixture
def folder(tmp_path):
    return write_reciting_model(tmp_path / "model")


def parsers(folder, **keys):
    model = ModelConfig(name="m", source=str(folder), **keys)
    return parsers_for(
        model, keys.get("engine", "vllm"), ModelStore(folder.parent / "cache", CacheConfig()).inspect(model)
    )


NAMED = [{"name": "default", "template": turn()}, {"name": "tool_use", "template": XML_CALL}]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": json.dumps({"chat_template": XML_CALL})},
        {"tokenizer_config.json": json.dumps({"chat_template": NAMED})},
        {"tokenizer_config.json": "{}", "chat_template.json": json.dumps({"chat_template": XML_CALL})},
        {"chat_template.jinja": XML_CALL},
        {"chat_template.jinja": turn(), "additional_chat_templates/tool_use.jinja": XML_CALL},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_template_is_found_wherever_transformers_keeps_it(folder, files, encoding):
    (folder / "additional_chat_templates").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text, encoding)
    assert parsers(folder) == ("qwen3_coder", None)


@pytest.mark.parametrize("text", ["", '{"chat_template": "",}'])
def test_a_damaged_file_is_named(folder, text):
    (folder / "tokenizer_config.json").write_text(text)
    with pytest.raises(SlotbookError, match=r"tokenizer_config\.json is no JSON"):
        parsers(folder)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("hermes", "qwen3")),
        ({"tool_parser": "xlam"}, ("xlam", "qwen3")),
        ({"reasoning_parser": "none"}, ("hermes", None)),
        ({"tool_parser": "None", "reasoning_parser": "deepseek_r1"}, (None, "deepseek_r1")),
        ({"engine_args": "--tool-call-parser=xlam"}, ("xlam", "qwen3")),
        ({"engine_args": "--chat-template other.jinja"}, (None, None)),
        ({"engine_args": "--chat-template other.jinja", "tool_parser": "xlam"}, ("xlam", None)),
        ({"engine": "llamacpp"}, (None, None)),
    ],
)
def test_what_is_written_wins(folder, keys, expected):
    assert parsers(folder, **keys) == expected


@pytest.mark.parametrize(
    ("template", "keys", "takes_tools", "may_show_date"),
    [
        (JSON_CALL, {"engine": "vllm"}, True, False),
        (JSON_CALL, {"engine": "vllm", "tool_parser": "none"}, False, False),
        (TOOLS + "{{ strftime_now('%d') }}", {"engine": "vllm"}, False, True),
        (TOOLS + "{{ date_string }}", {"engine": "llamacpp"}, True, True),
        (turn(), {"engine": "llamacpp"}, False, False),
        ("{{ message['tools'] }}{{ message.tools }}", {"engine": "llamacpp"}, False, False),
        (turn(), {"engine": "llamacpp", "engine_args": "--chat-template-file other.jinja"}, True, True),
        ("{{ date_string }}", {"engine": "simulated"}, True, False),
    ],
)
def test_what_gateways_learn_of_the_template(folder, template, keys, takes_tools, may_show_date):
    (folder / "chat_template.jinja").write_text(template)
    model = ModelConfig(name="m", source=str(folder), **keys)
    metadata = ModelStore(folder.parent / "cache", CacheConfig()).inspect(model)
    spec = engine_spec(model, metadata, (gpu("a", kind="cpu"),), 8 * GIB)
    assert (spec.takes_tools, spec.may_show_date) == (takes_tools, may_show_date)
    # A fingerprint that an earlier release took of a chat must not be compared with that of a completion.
    fingerprint_key, profile_key = engine_keys(replace(engine(model, gpu("a")), spec=spec))
    assert ("without a template" in fingerprint_key, " " in profile_key) == (may_show_date, False)
