"""What the tests of agents share: a model that follows a script, the recipes to run, and the checks after a task."""

import json
import re
import shlex
from typing import NamedTuple

from tests.support.clients import run
from tests.support.isolated import IsolatedShell
from tests.support.locations import ROOT
from tests.support.server import Tenant
from tests.support.strict_provider import StrictProvider, Turn, text_of

CONTEXT = 65536
PRICES = {"input_mtok": "1", "output_mtok": "2"}
_INTERPRETERS = {"sh": "bash -e -c", "js": "node --input-type=module -e", "python": "python -c"}


class Scripted(NamedTuple):
    provider: StrictProvider
    tenant: Tenant
    shell: IsolatedShell

    def run(self, recipe, **options):
        return self.shell.run(f"{_INTERPRETERS[recipe.language]} {shlex.quote(recipe.code)}", **options)

    def results(self):
        """Returns the text of each tool result in the model's last prompt."""
        return [text_of(message) for message in self._last_prompt("tool")]

    def check_conversation(self):
        """The model was asked once for each turn, and at the last it saw its reasoning and calls of all the others."""
        seen = [
            Turn(text_of(message), calls_in(message), message.get("reasoning_content", ""))
            for message in self._last_prompt("assistant")
        ]
        assert seen == [answered.turn._replace(after_s=0) for answered in self.provider.answered[:-1]]

    def check_bill(self):
        """The tenant pays for exactly the tokens that the provider counted, and nothing for what it refused."""
        usage, answered = self.tenant.usage(), self.provider.answered
        read, written = sum(one.input_tokens for one in answered), sum(one.output_tokens for one in answered)
        assert (usage["input_tokens"], usage["output_tokens"]) == (read, written)
        assert usage["charged_nanos"] == 1000 * read + 2000 * written > 0

    def _last_prompt(self, role):
        return [message for message in self.provider.answered[-1].request["messages"] if message["role"] == role]


def calls_in(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return tuple((function["name"], json.loads(function["arguments"])) for function in functions)


def script(*turns):
    """Returns a model that gives these answers in order, whatever it is asked."""
    remaining = iter(turns)
    return lambda request: next(remaining)


def call(name, **arguments):
    return name, arguments


class Recipe(NamedTuple):
    language: str
    code: str

    def replace(self, old, new):
        assert old in self.code
        return self._replace(code=self.code.replace(old, new))


def from_manual(client):
    page = (ROOT / "docs/clients.md").read_text()
    return Recipe(*re.search(rf"^## {client}\n.*?```(\w+)\n(.*?)```", page, re.DOTALL | re.MULTILINE).groups())


def from_console(client, url, model, task="generate"):
    module = (ROOT / "serve_app/console/static/bookings/recipes.js").read_text()
    booking = json.dumps({"model": model, "task": task, "context": CONTEXT})
    asking = f"console.log(recipes({booking}, {url!r})[{client!r}]);"
    return from_manual(client)._replace(code=run("node", "--input-type=module", "-e", module + asking))
