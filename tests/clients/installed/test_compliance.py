"""llm-comply checks each protocol's answers against its published specification."""

import json

import pytest

from tests.clients.installed.scripted import call
from tests.support.strict_provider import Turn

MODEL = "deepseek-r1-or-claude-4"
"""It skips its check of reasoning unless the model's name has one of some that it knows."""
CHECKS = {"open-responses": 13, "anthropic": 9, "openai-chat": 9}


def obliging(request):
    if request.get("tool_choice") == "required":
        return Turn(calls=(call("get_weather", location="San Francisco"),), reasoning="I need the tool.")
    return Turn("Hello there, friend.", reasoning="A greeting will do.")


@pytest.mark.parametrize("protocol", CHECKS)
def test_every_check_passes(serve, protocol):
    served = serve(obliging, MODEL)
    command = f"llm-comply --json --format {protocol} -u $OPENAI_BASE_URL -k $OPENAI_API_KEY -m {MODEL}"
    results = json.loads(served.shell.run(f"{command} || true"))["results"]
    assert [result for result in results if result["status"] != "passed" or "warnings" in result] == []
    assert (len(results), served.provider.refused) == (CHECKS[protocol], [])
    served.check_bill()
