"""Codex acts on Slotbook's errors and items as it does on OpenAI's, and a model's slip does not end its session."""

import pytest

from tests.clients.installed.scripted import call, from_manual, script
from tests.support.strict_provider import StrictProvider, Turn


def run_codex(served, name="coder"):
    """Returns all that it printed, whether or not it succeeded."""
    return served.shell.run(from_manual("Codex").replace("coder", name).code.rstrip() + " 2>&1 || true")


@pytest.mark.parametrize("status", [400, 200], ids=["at once", "in a stream that has begun"])
def test_it_knows_an_overlong_prompt(serve, monkeypatch, status):
    if status == 200:
        monkeypatch.setattr("serve_app.pipeline.run.KEEP_ALIVE_S", 0)
    served = serve(script(), context=2048)
    assert "ran out of room in the model's context window" in run_codex(served)
    assert [answer[:12] for answer in served.shell.received] == [b"HTTP/1.1 %d" % status]


def test_it_knows_an_empty_balance(serve, gateway):
    served = serve(script())
    served.shell.env["OPENAI_API_KEY"] = gateway.tenant(credit="0").key
    assert "Quota exceeded" in run_codex(served)


def test_it_applies_a_patch_with_its_custom_tool(serve):
    patch = "*** Begin Patch\n*** Add File: a.txt\n+hé\n*** End Patch\n"
    name = "gpt-5.5"  # It offers that tool only to models that it knows.
    served = serve(script(Turn("", (call("apply_patch", input=patch),), "One file will do."), Turn("Done.")), name)
    run_codex(served, name)
    assert (served.shell.work / "a.txt").read_text() == "hé\n"
    served.check_conversation()


def test_it_goes_on_after_a_call_whose_arguments_are_not_json(serve, monkeypatch):
    def lose_the_brace(self, turn, deltas=StrictProvider._deltas):
        whole = list(deltas(self, turn))
        return whole[:-1] if turn.calls else whole

    monkeypatch.setattr(StrictProvider, "_deltas", lose_the_brace)
    served = serve(script(Turn(calls=(call("exec_command", cmd="ls"),)), Turn("I slipped.")))
    assert "I slipped." in run_codex(served)
    assert "failed to parse function arguments" in served.results()[0]
