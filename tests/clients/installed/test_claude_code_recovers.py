"""Claude Code mends a request that Slotbook refuses in Anthropic's words. On any others it would stop."""

import json
import time

import pytest

from tests.clients.installed.scripted import call, from_manual, script
from tests.support.strict_provider import Refused, Turn, text_of

DONE = "The typo is fixed."
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def refusing(word, complaint, model):
    """Returns a model whose server refuses any request with `word` in it."""

    def picky(request):
        if word in json.dumps(request):
            raise Refused(complaint)
        return model(request)

    return picky


def reading(name):
    return Turn(calls=(call("Read", file_path=name),))


def finish(served):
    assert served.run(from_manual("Claude Code")).strip() == DONE
    served.check_bill()


@pytest.mark.parametrize(("name", "making"), [("a.png", f"echo {PNG} | base64 -d"), ("a.pdf", "echo %PDF-1.4")])
def test_a_file_that_the_model_cannot_read_is_taken_out(serve, name, making):
    served = serve(refusing("image_url", "coder is not a multimodal model", script(reading(name), Turn(DONE))))
    served.shell.run(f"{making} > {name}")
    finish(served)
    assert "Could not process" in served.results()[0]


def test_an_effort_that_the_provider_does_not_know_is_left_out(serve):
    complaint = "Unrecognized request argument supplied: reasoning_effort"
    served = serve(refusing("reasoning_effort", complaint, script(reading("a.txt"), Turn(DONE))))
    finish(served)
    assert served.provider.refused == [complaint]


def test_a_prompt_that_is_refused_after_its_stream_began_is_compacted(serve, monkeypatch):
    def model(request):
        if "<summary>" in text_of(request["messages"][-1]):
            compactions.append(request)
            return Turn("<summary>Files were read.</summary>")
        if not unread and not compactions:
            time.sleep(1)
            raise Refused("This model's maximum context length is 65536 tokens. However, you requested more.")
        return reading(unread.pop()) if unread else Turn(DONE)

    monkeypatch.setattr("serve_app.pipeline.run.KEEP_ALIVE_S", 0.1)
    unread, compactions = ["a.txt", "b.txt"], []
    served = serve(model)
    finish(served)
    assert (len(compactions), any(b"event: error" in answers for answers in served.shell.received)) == (1, True)


def test_a_deferred_tool_reaches_the_model_once_it_is_loaded(serve):
    loading = Turn(calls=(call("ToolSearch", query="select:NotebookEdit", max_results=1),))
    served = serve(script(loading, Turn(DONE)))
    finish(served)
    before, after = ({tool["function"]["name"] for tool in one.request["tools"]} for one in served.provider.answered)
    assert (after - before, "DeferredToolPlaceholder" in after) == ({"NotebookEdit"}, False)
