"""The tasks of the manual's recipes: the model's turns in each, and what must be true when it is done."""

import pytest

from tests.clients.installed.scripted import call
from tests.support.strict_provider import Turn

WRONG, RIGHT, DONE = "Helo, wörld\n", "Hello, wörld\n", "The typo is fixed."
TYPO_TASKS = {
    "Codex": (
        Turn("I will look.", (call("exec_command", cmd="cat README.md"), call("exec_command", cmd="ls")), "Read it."),
        Turn("", (call("exec_command", cmd="sed -i s/Helo/Hello/ README.md"),), "It lacks a letter."),
        Turn(DONE, reasoning="That was all."),
    ),
    "Claude Code": (
        Turn("I will look.", (call("Read", file_path="README.md"), call("Bash", command="ls")), "Read it."),
        Turn(
            "",
            (call("Edit", file_path="README.md", old_string="Helo", new_string="Hello", replace_all=False),),
            "A letter.",
        ),
        Turn(DONE, reasoning="That was all."),
    ),
}
FORECAST = "It is sunny in both."
WEATHER_TASK = (
    Turn("I will look.", (call("weather", city="Paris"), call("weather", city="Róm")), "These are two cities."),
    Turn("", (call("weather", city="Rome"),), "I misspelled that."),
    Turn(FORECAST, reasoning="Now I know."),
)
CODING_AGENTS = pytest.mark.parametrize("client", TYPO_TASKS)


def fix_the_typo(served, recipe, **options):
    readme = served.shell.work / "README.md"
    readme.write_text(WRONG)
    assert served.run(recipe, **options).strip() == DONE
    assert readme.read_text() == RIGHT
    served.check_bill()


def tell_the_weather(served, recipe):
    assert served.run(recipe).strip() == FORECAST
    assert served.results() == [f"It is sunny in {city}." for city in ("Paris", "Róm", "Rome")]
    assert served.provider.refused == []
    served.check_bill()
