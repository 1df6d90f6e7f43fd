import asyncio
import json

import numpy as np
import pytest

from cluster.engines.embedder.batcher import BATCH_TOKENS, Batcher
from cluster.engines.embedder.encoder import pool, read_pooling, read_tokenizer
from tests.support.locations import FIXTURES


@pytest.mark.parametrize(
    ("mode", "expected"), [("mean", [-2, 5]), ("cls", [-1, 5]), ("max", [-1, 5]), ("lasttoken", [-3, 5])]
)
def test_pooling_ignores_padding(mode, expected):
    states = np.array([[[-1], [-3], [99]], [[5], [99], [99]]], np.float32)
    mask = np.array([[True, True, False], [True, False, False]])
    assert pool(states, mask, mode).ravel().tolist() == expected


def test_pooling_and_normalisation_come_from_the_models_files(tmp_path):
    def write(*modules):
        listed = [
            {"type": f"sentence_transformers.models.{name}", "path": f"{n}_{name}"} for n, name in enumerate(modules)
        ]
        (tmp_path / "modules.json").write_text(json.dumps(listed))

    assert read_pooling(tmp_path) == ("mean", True)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    write("Transformer", "Pooling")
    assert read_pooling(tmp_path) == ("cls", False)
    write("Transformer", "Pooling", "Dense", "Normalize")
    with pytest.raises(SystemExit, match="Dense layer"):
        read_pooling(tmp_path)


async def test_requests_share_batches_and_a_huge_one_does_not_hold_up_the_rest():
    batches, finished = [], []

    def embed(batch):
        batches.append(batch)
        return [ids[0] for ids in batch]

    async def request(name, inputs):
        assert await batcher.embed(inputs) == [ids[0] for ids in inputs]
        finished.append(name)

    batcher = Batcher(embed)
    running = asyncio.create_task(batcher.run_forever())
    await asyncio.gather(*(request(n, [[n] * 10]) for n in range(5)))
    assert len(batches) == 1
    await asyncio.gather(request("huge", [[n] * (1 + n % 200) for n in range(500)]), request("small", [[7] * 300]))
    running.cancel()
    assert finished[-2:] == ["small", "huge"]
    assert max(len(batch) * max(map(len, batch)) for batch in batches) <= BATCH_TOKENS


def test_a_tokenizer_neither_truncates_nor_pads_whatever_its_file_says(tmp_path):
    settings = json.loads((FIXTURES / "conversion/llama-3.tokenizer.json").read_text())
    settings["truncation"] = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    settings["padding"] = {
        "strategy": {"Fixed": 4},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "",
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    assert [len(one.ids) for one in read_tokenizer(tmp_path).encode_batch(["!", "!" * 9])] == [2, 10]
