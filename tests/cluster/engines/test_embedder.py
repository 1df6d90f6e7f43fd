import asyncio
import json
from itertools import product

import numpy as np
import pytest
import tokenizers

from cluster.engines.embedder.batcher import BATCH_TOKENS, Batcher
from cluster.engines.embedder.encoder import pool, read_pooling
from cluster.engines.embedder.tokenizer import Tokenizer, read_tokenizer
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
        assert await batcher.run(inputs) == [ids[0] for ids in inputs]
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


def special(token, type_id=0):
    return {"SpecialToken": {"id": token, "type_id": type_id}}


def text(name, type_id=0):
    return {"Sequence": {"id": name, "type_id": type_id}}


BERT = {
    "type": "TemplateProcessing",
    "single": [special("<s>"), text("A"), special("</s>")],
    "pair": [special("<s>"), text("A"), special("</s>"), text("B", 1), special("</s>", 1)],
    "special_tokens": {name: {"id": name, "ids": [id], "tokens": [name]} for name, id in (("<s>", 1), ("</s>", 2))},
}
ROBERTA = {"type": "RobertaProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2], "trim_offsets": True}


@pytest.mark.parametrize("template", [BERT, ROBERTA | {"add_prefix_space": False}], ids=["bert", "roberta"])
@pytest.mark.parametrize(("context", "side"), [(12, "Right"), (13, "Right"), (12, "Left")])
def test_texts_and_pairs_are_cut_as_the_tokenizers_library_cuts_them(tmp_path, template, context, side):
    settings = json.loads((FIXTURES / "conversion/llama-3.tokenizer.json").read_text()) | {"post_processor": template}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"truncation_side": side.lower()}))
    settings["truncation"] = {"max_length": context, "stride": 0, "strategy": "LongestFirst", "direction": side}
    library, ours = tokenizers.Tokenizer.from_str(json.dumps(settings)), Tokenizer(tmp_path, context)
    library, whole = library.compile() if hasattr(library, "compile") else library, read_tokenizer(tmp_path)

    def check(tokenized, given):
        (expected,), (uncut,) = library.encode_batch([given]), whole.encode_batch([given])
        assert tokenized.inputs[0].T.tolist() == [expected.ids, expected.type_ids], given
        assert tokenized.truncated == (len(uncut.ids) > context)

    for first, second in product(range(1, 13), repeat=2):
        query, document = "!#$%&()*+-/;"[:first], "<=>?@[]^{|}~"[:second]
        check(ours.texts([query]), query)
        check(ours.pairs(query, [document]), (query, document))
