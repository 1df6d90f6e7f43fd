"""An untrusted host's tokens are counted by the cluster's own tokenizer, in a real worker."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import orjson
import pytest
from tokenizers import Tokenizer

from cluster.common.errors import ReplicaFailed
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.models.convert import convert
from cluster.models.prepare import sharing_of
from cluster.models.store import ModelStore
from cluster.protocol.hosts import HostTerms
from cluster.protocol.models import ignore_progress
from serve_app.common.host_counts import HostTokenCounter
from serve_app.common.replica_errors import refusal_for
from serve_app.common.streams import TokenBounds
from serve_app.gateway.tokenizer_pool import TokenizerProcess
from serve_app.pipeline.embedding import _VectorReader, parse_embedding
from tests.support.locations import FIXTURES
from tests.support.pools import replica
from tests.support.tiny_models import CONFIGS, write_tiny_model
from tests.support.waiting import eventually

PATH = FIXTURES / "conversion/llama-3.tokenizer.json"
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TEXT = "def f(x):\n    return {'速度': x + 1234}"


def tokens_in(text):
    return len(Tokenizer.from_file(str(PATH)).encode(text, add_special_tokens=False))


def counter(max_tokens=1000):
    return HostTokenCounter(TokenBounds(1, 1, 7, max_tokens=max_tokens), replica(host=HostTerms("lab"), context=4096))


def delta(text, reason=None, **rest):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": reason}], **rest}


@pytest.fixture
def store(hub, paths):
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}}
    files = {"tokenizer.json": PATH.read_bytes(), "tokenizer_config.json": json.dumps(settings).encode()}
    hub.publish("owner/open", files | {"config.json": b"{}", "model.safetensors": b"weights"})
    return ModelStore(paths.models, CacheConfig())


@asynccontextmanager
async def counting(store, source="owner/open"):
    path = Path(sharing_of(store, ModelConfig(name="m", source=source)).tokenizer)
    process = TokenizerProcess(partial(asyncio.to_thread, path.read_bytes))
    await eventually(lambda: process.is_ready)
    yield partial(process.count_body, salt="")
    process.task.cancel()
    await asyncio.wait([process.task])


def test_only_what_a_stranger_could_download_is_public_and_no_weights_are_fetched_to_find_that_out(store, hub):
    assert sharing_of(store, ModelConfig(name="m", source="owner/open")).is_public
    assert hub.authorizations[0] is None and "model.safetensors" not in dict(hub.downloads)
    drafted = ModelConfig(name="m", source="owner/open", engine_args=["--spec-model", "owner/private"])
    assert not sharing_of(store, drafted).is_public
    hub.gated.add("owner/open")
    for source in ("owner/open", "owner/private", "/local/folder"):
        assert not sharing_of(store, ModelConfig(name="m", source=source)).is_public


@pytest.mark.parametrize("name", CONFIGS)
async def test_a_lone_gguf_file_is_counted_by_the_vocabulary_and_the_template_in_its_header(store, hub, tmp_path, name):
    folder = write_tiny_model(tmp_path / name, name)
    named = json.loads((settings := folder / "tokenizer_config.json").read_text())
    settings.write_text(json.dumps(named | {"chat_template": TEMPLATE}))
    convert(folder, [path.name for path in folder.glob("*.safetensors")], tmp_path / "m.gguf", "f16", ignore_progress)
    hub.publish("owner/lone", {"m.gguf": (tmp_path / "m.gguf").read_bytes()})
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [
        TEXT,
        *(case["text"] for case in json.loads((FIXTURES / "conversion/expected.json").read_text())[name]["tokens"]),
    ]
    async with counting(store, "owner/lone") as count_body:
        for text in texts:
            assert await count_body(orjson.dumps({"prompt": text})) == len(original.encode(text))
            chat = orjson.dumps({"messages": [{"role": "user", "content": text}]})
            assert await count_body(chat) == len(
                original.encode(f"<s>[user]{text}[assistant]", add_special_tokens=False)
            )


async def test_every_kind_of_input_is_counted_as_its_engine_would(store):
    call = {"function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": [{"text": "a"}, {"text": "b"}]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    bodies = [
        ({"messages": messages, "tools": ["é"]}, tokens_in('<s>["é"][user]a\nb[assistant]Oslo[assistant]')),
        ({"prompt": [1, 2, 3]}, 3),
        ({"prompt": [TEXT, TEXT], "add_special_tokens": False}, 2 * tokens_in(TEXT)),
        ({"input": [TEXT, [1, 2]], "longest": 5}, 7),
        ({"query": TEXT, "documents": [TEXT, TEXT], "longest": 9}, 18),
        ({"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, 0),
    ]
    async with counting(store) as count_body:
        assert [await count_body(orjson.dumps(body)) for body, _ in bodies] == [tokens for _, tokens in bodies]


async def test_with_a_tokenizer_the_bill_is_the_same_however_the_host_cuts_its_text_and_whatever_it_claims(store):
    for pieces in ([TEXT], list(TEXT)):
        seen = counter()
        for piece in pieces:
            seen.read(delta(piece, usage={"prompt_tokens": 900, "completion_tokens": 900}))
        seen.read(delta("", "stop"))
        async with counting(store) as count_body:
            await seen.recount(orjson.dumps({"prompt": [1, 2, 3]}), count_body)
        assert seen.count()[:3] == (3, tokens_in(TEXT) + 1, False) and not seen.whole_input


def test_an_answer_is_bounded_in_bytes_and_choices():
    with pytest.raises(ReplicaFailed):
        counter(max_tokens=1).read(delta("", padding="x" * 2**24))
    with pytest.raises(ValueError, match="not asked for"):
        counter().read({"choices": [{"index": 1, "delta": {"content": "x"}}]})


def test_a_hosts_error_is_one_line_of_text_and_teaches_nothing_about_other_engines():
    hosted = replica(host=HostTerms("lab"))
    assert refusal_for(400, {"message": "a\x1b[2J\nb"}, hosted).message.isprintable()
    assert hosted.address != replica().address


def test_an_answer_of_vectors_that_never_end_costs_little_to_refuse():
    """Each of the two loops would take hours if the work grew with the square of the answer."""
    request = parse_embedding(b'{"model": "m", "input": "a"}')
    reader = _VectorReader(request)
    reader.read(b'"embedding":[' * 500_000)
    for _ in range(100_000):
        reader.read(b'"')
    with pytest.raises(orjson.JSONDecodeError):
        reader.finish()
    with pytest.raises(ValueError, match="too long"):
        _VectorReader(request, 16_384).read(orjson.dumps({"embedding": [0] * 20_000}))
