"""Real agents finish tasks of several turns through a gateway, with the recipes of the manual and the console."""

import json
import shutil

import pytest

from tests.clients.installed.scripted import call, from_console, from_manual, script
from tests.clients.installed.tasks import (
    CODING_AGENTS,
    DONE,
    TYPO_TASKS,
    WEATHER_TASK,
    WRONG,
    fix_the_typo,
    tell_the_weather,
)
from tests.support.locations import ROOT
from tests.support.strict_provider import Turn, text_of


@pytest.fixture(params=["manual", "console"])
def published(request, gateway, client):
    """A model's name, and the client's recipe for it. The console's must also take a name as the hub has them."""
    if request.param == "manual":
        return "coder", from_manual(client)
    return "acme/coder-7B", from_console(client, gateway.url, "acme/coder-7B")


@CODING_AGENTS
def test_a_coding_agent_fixes_a_typo(serve, client, published):
    name, recipe = published
    served = serve(script(*TYPO_TASKS[client]), name)
    fix_the_typo(served, recipe)
    read, listed, _ = served.results()
    assert (WRONG.strip() in read, "README.md" in listed, served.provider.refused) == (True, True, [])
    served.check_conversation()


@pytest.mark.parametrize("client", ["Vercel AI SDK", "OpenAI Agents SDK"])
def test_an_sdk_calls_its_tools(serve, client, published):
    name, recipe = published
    served = serve(script(*WEATHER_TASK), name)
    tell_the_weather(served, recipe)
    served.check_conversation()


AI_SDK_VARIANTS = {
    "streamed": [("generateText,", "streamText,"), ("await generateText", "streamText"), ("(text)", "(await text)")],
    "nothing stored": [("prompt }", "prompt, providerOptions: { openai: { store: false } } }")],
    "chat": [('openai("coder")', 'openai.chat("coder")')],
}
_STREAMED_RUN = """
async def run_streamed(*arguments):
    result = Runner.run_streamed(*arguments)
    async for _ in result.stream_events():
        pass
    return result

set_tracing_disabled("""
AGENTS_SDK_VARIANTS = {
    "streamed": [
        ("from agents", "import asyncio\nfrom agents"),
        ("set_tracing_disabled(", _STREAMED_RUN),
        ("Runner.run_sync(", "asyncio.run(run_streamed("),
        (").final_output", ")).final_output"),
    ],
    "previous_response_id": [('?")', '?", auto_previous_response_id=True)')],
    "chat": [("OpenAIResponsesModel", "OpenAIChatCompletionsModel")],
}


@pytest.mark.parametrize(
    ("client", "changes"),
    [
        pytest.param(client, changes, id=f"{client}, {name}")
        for client, variants in [("Vercel AI SDK", AI_SDK_VARIANTS), ("OpenAI Agents SDK", AGENTS_SDK_VARIANTS)]
        for name, changes in variants.items()
    ],
)
def test_an_sdk_calls_its_tools_in_its_other_ways(serve, client, changes):
    recipe = from_manual(client)
    for old, new in changes:
        recipe = recipe.replace(old, new)
    tell_the_weather(serve(script(*WEATHER_TASK)), recipe)


def test_codex_runs_functions_of_a_namespace(serve):
    """Codex repeats the goal in an output that belongs to no call, which a template would refuse."""
    setting = Turn(calls=(call("goals__create_goal", objective="Spell well"),))
    reaching = Turn(calls=(call("goals__update_goal", status="complete"),))
    served = serve(script(setting, *TYPO_TASKS["Codex"][:-1], reaching, Turn(DONE)))
    fix_the_typo(served, from_manual("Codex"))
    assert json.loads(served.results()[-1])["goal"].items() >= {"objective": "Spell well", "status": "complete"}.items()


def test_a_subagent_of_codex_reports_back(serve):
    def model(request):
        last = request["messages"][-1]
        if text_of(last).endswith("Find the typo"):
            return Turn("It is in the first word.")
        if not any(message["role"] == "tool" for message in request["messages"]):
            return Turn(calls=(call("multi_agent_v1__spawn_agent", message="Find the typo"),))
        if "It is in the first word." in json.dumps(request["messages"]):
            return Turn(DONE)
        return Turn(calls=(call("multi_agent_v1__wait_agent", targets=[json.loads(last["content"])["agent_id"]]),))

    served = serve(model)
    assert served.run(from_manual("Codex")).strip() == DONE
    served.check_bill()


@CODING_AGENTS
def test_a_picture_that_a_tool_has_read_reaches_the_model(serve, client):
    looking = {"Codex": call("view_image", path="a.png"), "Claude Code": call("Read", file_path="a.png")}[client]
    served = serve(script(Turn(calls=(looking,)), Turn(DONE)))
    shutil.copy(next(ROOT.glob("docs/**/*.png")), served.shell.work / "a.png")
    recipe = from_manual(client)
    recipe = recipe.replace("features.view_image = false\n", "") if client == "Codex" else recipe
    assert served.run(recipe).strip() == DONE
    assert '"url": "data:image/' in json.dumps(served.provider.answered[-1].request["messages"])


@CODING_AGENTS
def test_a_coding_agent_resumes_its_conversation(serve, client):
    served, recipe = serve(script(*TYPO_TASKS[client], Turn("You are welcome."))), from_manual(client)
    fix_the_typo(served, recipe)
    resuming = {"Codex": "resume --last", "Claude Code": "--continue"}[client]
    assert served.run(recipe.replace('"Fix the typo in README.md"', f"{resuming} Thanks")).strip() == "You are welcome."
    served.check_conversation()


def test_a_subagent_of_claude_code_gets_the_same_model(serve):
    delegating = call("Agent", description="Look", prompt="Find the typo", model="haiku", run_in_background=False)
    served = serve(script(Turn(calls=(delegating,)), Turn("It is in the first word."), Turn(DONE)))
    assert served.run(from_manual("Claude Code")).strip() == DONE
    assert "It is in the first word." in served.results()[0]
    served.check_bill()
