"""`model plan` answers from a model's metadata alone."""

import json
import struct

import pytest
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.common.errors import SlotbookError
from cluster.common.units import GIB
from cluster.config.engine_args import flag_value
from tests.support.architectures import ARCHITECTURES

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


def outline(folder, name, *, index=True, headers=True):
    """Writes a model's folder with none of its weights."""
    size, config = ARCHITECTURES[name]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text('{{ tools }}<tool_call>{"name": 1, "arguments": 2}</tool_call>')
    if index:
        listed = {"metadata": {"total_size": size}, "weight_map": dict(zip("ab", SHARDS, strict=True))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listed))
    for shard in SHARDS if headers else ():
        header = json.dumps({"__metadata__": {}, "a": {"dtype": "BF16", "data_offsets": [0, size // 2]}}).encode()
        (folder / shard).write_bytes(struct.pack("<Q", len(header)) + header)
    return folder


def run(source, memory, *settings, as_json=True):
    flags = [*(f"--set={setting}" for setting in settings), *["--json"] * as_json]
    result = CliRunner().invoke(
        app, ["model", "plan", str(source), "--gpu-memory", memory, *flags], catch_exceptions=False
    )
    assert result.exit_code == 0
    return json.loads(result.stdout) if as_json else result.stdout


@pytest.mark.parametrize("parts", [{}, {"index": False}, {"headers": False}])
def test_an_8b_model_on_80_gib_suits_an_agent(tmp_path, parts):
    made = run(outline(tmp_path, "Qwen3-8B", **parts), "80GiB")
    assert (made["fits"], made["context"], made["slots"], made["weights_bytes"]) == (True, 40_960, 64, 16_380_000_000)
    names = ("serve", "--max-model-len", "--max-num-seqs", "--tool-call-parser")
    assert [flag_value(made["command"], name) for name in names] == ["WEIGHTS", "40960", "64", "hermes"]


@pytest.mark.parametrize(
    ("name", "memory", "settings", "words"),
    [
        ("Gemma-3-27B", "80 gib", ["context=65536"], "It fits"),
        ("Qwen3.5-27B", "80GB", ["context=131072"], "It fits"),
        ("Llama-3.3-70B", "80GiB", ["gpus=3"], "on each of 3 GPUs"),
        ("Llama-3.1-8B", "32GiB", ["gpus=0"], "on the CPU"),
        ("Gemma-3-27B", "24GiB", ["engine_args=--gpu-memory-utilization 0.9"], "does not fit"),
        ("Llama-3.3-70B", "80GiB", [], "It would fit with gpus: 2"),
        ("Llama-2-7B", "80GiB", ["context=8192"], "supports at most 4096"),
    ],
)
def test_it_says_whether_a_model_fits_and_succeeds_either_way(tmp_path, name, memory, settings, words):
    made = run(outline(tmp_path, name), memory, *settings)
    assert words in made["summary"]
    assert made["fits"] == made["summary"].startswith("It fits")
    assert run(tmp_path, memory, *settings, as_json=False).startswith(made["summary"])


def test_a_draft_model_is_read_too(tmp_path):
    draft = outline(tmp_path / "draft", "Llama-3.2-3B")
    made = run(outline(tmp_path / "model", "Llama-3.1-8B"), "80GiB", f"engine_args=--spec-model {draft}")
    assert made["weights_bytes"] == 16_060_000_000 + 6_430_000_000


def test_the_header_of_a_gguf_file_is_enough(tmp_path):
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_block_count(32)
    writer.add_context_length(131_072)
    writer.add_embedding_length(4096)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    for name in "ab":
        writer.add_tensor_info(name, (1 << 15, 1 << 15), np.dtype(np.float16), 2 * GIB)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_ti_data_to_file,
        writer.close,
    ):
        write()
    made = run(tmp_path / "m.gguf", "24GiB")
    assert (made["weights_bytes"], made["command"][0], made["context"], made["slots"]) == (
        4 * GIB,
        "llama-server",
        32_768,
        4,
    )


@pytest.mark.parametrize("memory", ["80", "lots", "-1GiB", ""])
def test_a_size_needs_a_unit(tmp_path, memory):
    with pytest.raises(SlotbookError, match="Write it with its unit"):
        run(outline(tmp_path, "Qwen3-8B"), memory)


@pytest.mark.parametrize("config", ["[]", "{", '{"num_hidden_layers": 1e12}', '{"hidden_size": -1}', '{"n_head": "x"}'])
def test_a_damaged_configuration_is_named(tmp_path, config):
    (outline(tmp_path, "Qwen3-8B") / "config.json").write_text(config)
    with pytest.raises(SlotbookError, match="cannot be read"):
        run(tmp_path, "80GiB")
