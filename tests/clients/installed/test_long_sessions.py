"""Coding agents go on when their conversation outgrows the context, and when the model is silent for minutes."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.clients.installed.scripted import call, from_manual, script
from tests.clients.installed.tasks import DONE, TYPO_TASKS, fix_the_typo
from tests.support.strict_provider import Turn, text_of
from tests.support.waiting import PATIENCE_S

CONTEXT = 32768
"""The least that the manual advises."""
SUMMARY = "Many lines were read."
COMMAND_TOOLS = {"Codex": ("exec_command", "cmd"), "Claude Code": ("Bash", "command")}
SILENCE_S = 330
"""After five minutes Claude Code gives up on a silent server, and Codex on a stream that has had no event."""


def read_more_than_fits(serve, client, recipe):
    """The model reads 15 files of 2,300 tokens each, and summarises the conversation when it is asked to."""
    tool, parameter = COMMAND_TOOLS[client]
    unread = [call(tool, **{parameter: f"cat {number}.txt"}) for number in range(15)]

    def model(request):
        last = text_of(request["messages"][-1])
        if "summary" in last and SUMMARY not in last:
            return Turn(f"<summary>{SUMMARY}</summary>")
        return Turn(calls=(unread.pop(),)) if unread else Turn(DONE)

    served = serve(model, context=CONTEXT)
    served.shell.run('for n in $(seq 0 14); do seq -f "line %g of file $n" 500 > $n.txt; done')
    assert served.run(recipe).strip() == DONE
    assert SUMMARY in json.dumps(served.provider.answered[-1].request["messages"])
    served.check_bill()
    return b"".join(served.shell.received)


def test_codex_compacts_before_its_prompt_is_too_long(serve):
    recipe = from_manual("Codex").replace("65536", str(CONTEXT))
    assert b"context_length_exceeded" not in read_more_than_fits(serve, "Codex", recipe)


def test_claude_code_compacts_when_its_prompt_is_refused_and_goes_on(serve):
    assert b"prompt is too long" in read_more_than_fits(serve, "Claude Code", from_manual("Claude Code"))


def test_coding_agents_sit_through_a_long_silence(serve):
    def wait_and_fix(client):
        first, *rest = TYPO_TASKS[client]
        name = client.replace(" ", "-")
        served = serve(script(first._replace(after_s=SILENCE_S), *rest), name, stall_timeout="10m")
        recipe = from_manual(client).replace("coder", name)
        return served, pool.submit(fix_the_typo, served, recipe, patience_s=SILENCE_S + PATIENCE_S)

    with ThreadPoolExecutor() as pool:
        for served, fixing in [wait_and_fix(client) for client in TYPO_TASKS]:
            fixing.result()
            served.check_conversation()
