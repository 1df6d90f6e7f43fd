"""LlamaIndex and Cohere's SDK retrieve with real models, by the recipes of the manual and the console."""

import re

import pytest

from tests.clients.installed.scripted import Recipe, from_console, from_manual, script
from tests.support import minilm
from tests.support.clients import EMBED, RERANK
from tests.support.strict_provider import Turn, text_of

ANSWER = "At nine."
FERRY = "The ferry to the island leaves the harbour at nine in the morning. "
OTHER_SUBJECTS = (
    "Bread needs flour, water and salt, and the dough must rest overnight. ",
    "A violin has four strings, and its bow is strung with horsehair. ",
    "Tomatoes ripen in late summer if they get enough sun and water. ",
)
DOCUMENT = "\n\n\n".join(sentence * 65 for sentence in (*OTHER_SUBJECTS[:2], FERRY, OTHER_SUBJECTS[2]))
"""Each subject nearly fills one of LlamaIndex's chunks of 1,024 tokens, of which the embedder reads 256."""


@pytest.fixture(scope="module", autouse=True)
def models(gateway, tmp_path_factory):
    embedder = {"name": "minilm", "source": minilm.write_embedder(tmp_path_factory.mktemp("embedder")), **EMBED}
    reranker = {"name": "reranker", "source": minilm.write_reranker(tmp_path_factory.mktemp("reranker")), **RERANK}
    for model in (embedder, reranker):
        gateway.api.post("/api/v1/models", json=model).raise_for_status()
    yield
    for model in (embedder, reranker):
        gateway.api.delete(f"/api/v1/models/{model['name']}")


@pytest.fixture
def served(serve):
    return serve(script(Turn(ANSWER)))


@pytest.mark.parametrize("reranks", [False, True], ids=["at its defaults", "with a reranker"])
def test_llamaindex_indexes_and_queries_a_long_document(served, reranks):
    recipe = from_manual("LlamaIndex")
    if reranks:
        recipe = recipe._replace(code=recipe.code.rpartition("print(")[0] + from_manual("Rerank in LlamaIndex").code)
    (served.shell.work / "documents").mkdir()
    (served.shell.work / "documents/long.txt").write_text(DOCUMENT)
    assert served.run(recipe).strip() == ANSWER
    (asked,) = served.provider.answered
    passages = text_of(asked.request["messages"][-1]).split("file_path:")[1:]
    assert (len(passages), passages[0].count(FERRY.strip()) > 40) == (2, True)
    assert b"".join(served.shell.received).count(b'"truncated":true') == 1 + reranks


@pytest.mark.parametrize("source", ["manual", "console"])
def test_coheres_sdk(gateway, served, source):
    recipe = from_manual("Rerank")
    if source == "console":
        recipe = recipe._replace(code=from_console("Python", gateway.url, "reranker", task="rerank").code)
    assert re.fullmatch(r"1 0\.9\d+\n0 \S+\n", served.run(recipe))
    assert served.tenant.usage()["input_tokens"] > 0


def test_coheres_older_client_gets_its_documents_back_and_its_own_errors(served):
    code = """
import os, cohere
client = cohere.Client(os.environ["SLOTBOOK_KEY"], base_url=os.environ["SLOTBOOK_URL"])
documents = [{"title": "Dogs", "text": "They bark."}, {"title": "Cats", "text": "They purr."}]
asked = {"query": "Do cats purr?", "documents": documents, "rank_fields": ["title", "text"], "return_documents": True}
answer = client.rerank(model="reranker", top_n=1, **asked)
print([result.document.text for result in answer.results], int(answer.meta.billed_units.input_tokens))
try:
    client.rerank(model="minilm", **asked)
except cohere.BadRequestError as error:
    print(error.body["error"]["code"])
"""
    printed = served.run(Recipe("python", code))
    assert printed == f"['They purr.'] {served.tenant.usage()['input_tokens']}\nwrong_endpoint\n"
