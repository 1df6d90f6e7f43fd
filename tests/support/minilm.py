"""Puts two real MiniLM models into folders, each with an ONNX graph beside the files of sentence-transformers.

Their repositories hold such a graph too, but a mirror of the hub may serve only their safetensors.
"""

import json
import shutil

import onnx
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.store import ModelStore
from cluster.protocol.models import ignore_progress

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def _fetch(**keys):
    store = ModelStore(Paths.find().models, CacheConfig())
    return store.fetch(ModelConfig(name="m", **keys), ignore_progress, as_gguf=False)


def write_embedder(folder):
    """Xenova's export has the graph, and lacks the file that gives the model's max_seq_length of 256."""
    snapshot_download(EMBEDDER, allow_patterns="*.json", local_dir=folder)
    (folder / "model.onnx").symlink_to(_fetch(source="Xenova/all-MiniLM-L6-v2", task="embed").path)
    return str(folder)


def write_reranker(folder):
    weights = _fetch(source=RERANKER, task="rerank", engine="vllm")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(weights.folder / name, folder)
    config = json.loads((folder / "config.json").read_bytes())
    onnx.save(_bert_classifier(config, load_file(weights.path)), folder / "model.onnx")
    return str(folder)


def _bert_classifier(config, tensors):
    """Returns a graph with the inputs and the output of an exported BertForSequenceClassification."""
    nodes, initializers = [], []

    def op(kind, *inputs, **attributes):
        nodes.append(onnx.helper.make_node(kind, inputs, [output := f"value{len(nodes)}"], **attributes))
        return output

    def weight(name, transposed=False):
        initializers.append(onnx.numpy_helper.from_array(tensors[name].T if transposed else tensors[name], name))
        return name

    def linear(name, x):
        return op("Add", op("MatMul", x, weight(f"{name}.weight", transposed=True)), weight(f"{name}.bias"))

    def add_and_norm(name, x, residual):
        scale_and_bias = (weight(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        return op("LayerNormalization", op("Add", x, residual), *scale_and_bias, epsilon=config["layer_norm_eps"])

    def embedded(kind, ids):
        return op("Gather", weight(f"bert.embeddings.{kind}_embeddings.weight"), ids)

    zero, one = (op("Constant", value_int=number) for number in (0, 1))
    positions = op("CumSum", "attention_mask", one, exclusive=1)
    words = op("Add", embedded("word", "input_ids"), embedded("token_type", "token_type_ids"))
    x = add_and_norm("bert.embeddings", words, embedded("position", positions))
    mask = op("Cast", "attention_mask", to=onnx.TensorProto.INT32)
    for layer in (f"bert.encoder.layer.{number}" for number in range(config["num_hidden_layers"])):
        projections = [linear(f"{layer}.attention.self.{part}", x) for part in ("query", "key", "value")]
        heads = config["num_attention_heads"]
        attended = op("MultiHeadAttention", *projections, "", mask, num_heads=heads, domain="com.microsoft")
        x = add_and_norm(f"{layer}.attention.output", linear(f"{layer}.attention.output.dense", attended), x)
        inner = op("Gelu", linear(f"{layer}.intermediate.dense", x))
        x = add_and_norm(f"{layer}.output", linear(f"{layer}.output.dense", inner), x)
    logits = linear("classifier", op("Tanh", linear("bert.pooler.dense", op("Gather", x, zero, axis=1))))

    described = onnx.helper.make_tensor_value_info
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = [described(name, onnx.TensorProto.INT64, ["batch", "tokens"]) for name in names]
    outputs = [described(logits, onnx.TensorProto.FLOAT, ["batch", 1])]
    graph = onnx.helper.make_graph(nodes, "bert", inputs, outputs, initializers)
    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
