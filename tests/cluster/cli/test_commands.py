"""Every command has an example that works, and is in the reference with its flags."""

import re
import shlex
from datetime import timedelta

import pytest
import typer
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.common.clock import utc_now
from tests.support.builders import gpu, model
from tests.support.locations import ROOT
from tests.support.standalone import Standalone

PROGRAM = typer.main.get_command(app)
FLAG = r"--[a-z][a-z-]*"


def walk(command, *words):
    yield " ".join(words), command
    for name, below in getattr(command, "commands", {}).items():
        yield from walk(below, *words, name)


COMMANDS = dict(walk(PROGRAM))


def parse(arguments):
    """Returns the name of the command that would run. A wrong flag, value or number of arguments raises."""
    words = []
    while arguments and " ".join([*words, arguments[0]]) in COMMANDS:
        words.append(arguments.pop(0))
    command = COMMANDS[" ".join(words)]
    if arguments != ["--help"] and not (len(arguments) == 1 and not words and arguments[0] in flags_of(PROGRAM)):
        assert not (arguments and hasattr(command, "commands") and not arguments[0].startswith("--")), arguments
        command.make_context("slotbook", arguments)
    return " ".join(words)


def options_of(command):
    """Returns each visible option as the set of its spellings."""
    options = (p for p in command.params if p.param_type_name == "option" and not p.hidden)
    return [{*option.opts, *option.secondary_opts} for option in options]


def flags_of(command):
    return set().union(*options_of(command))


def help_of(name):
    return CliRunner().invoke(app, [*name.split(), "--help"], prog_name="slotbook").output


def examples(shown):
    lines = shown.partition("Examples:\n")[2].splitlines()
    return [shlex.split(re.search(r"\bslotbook ([^|)>]*)", line)[1]) for line in lines]


@pytest.mark.parametrize("name", COMMANDS)
def test_its_help_has_an_example_that_parses(name):
    shown = help_of(name)
    assert (bool(examples(shown)), "$ slotbook" in shown) == (True, False)
    for arguments in examples(shown):
        ran = parse(arguments)
        assert ran == name or (hasattr(COMMANDS[name], "commands") and ran.startswith(name))


def test_the_examples_of_the_client_commands_run(paths):
    # These commands need Ray, a hub, time or files.
    others = ("up", "deploy", "undeploy", "doctor", "ledger", "top", "model add", "model pull", "import")
    others += ("member import", "batch", "files")
    others += ("join", "hosting")  # tests/cluster/host runs these.
    others += ("rental end",)  # This needs a rental, and test_rented_jobs.py runs it.
    others += ("workspace",)  # These need a bare booking, and test_workspaces.py runs them.
    names = [name for name, c in COMMANDS.items() if not (hasattr(c, "commands") or name.startswith(others))]
    first = ["tenant create", "key create", "member add", "model unload", "model load", "book", "maintenance add"]
    last = ["drain", "model reset", "model remove", "invoice close"]
    devices, ids = [gpu(name, node="node-1") for name in ("GPU-1234", "GPU-5678")], {}
    server = Standalone(paths, devices, models=[model("smol")])
    server.config_file = paths.state / "slotbook.yaml"
    server.config_file.write_text(server.config.model_dump_json(exclude_unset=True))
    with server:
        for name in [*first, *(name for name in names if name not in first + last), *last]:
            if name == "drain":  # A drain would wait for the bookings to end.
                for booking in server.api.get("/api/v1/bookings?live=true").json()["data"]:
                    server.api.delete(f"/api/v1/bookings/{booking['id']}")
            if name.startswith("invoice"):
                ids.setdefault("2030-01", f"{utc_now():%Y-%m}")
                server.clock_offset = timedelta(days=32 * (name == "invoice close"))
            if name == "withdraw":  # Only an entry that has found no room can be withdrawn.
                window = {"start": (utc_now() + timedelta(days=80)).isoformat(), "duration": "1h"}
                server.api.post(
                    "/api/v1/maintenance", json={"devices": ["GPU-1234", "GPU-5678"], **window}
                ).raise_for_status()
                entry = server.api.post("/api/v1/waitlist", json={"model": "smol", "tenant": "search", **window})
                ids["wait_0123456789abcdef"] = entry.raise_for_status().json()["id"]
            if name == "request":  # Even a request that is refused has a record.
                server.api.post("/v1/completions", headers={"x-request-id": examples(help_of(name))[0][-1]})
            for arguments in examples(help_of(name)):
                done = CliRunner().invoke(
                    app, [ids.get(word, word) for word in arguments], "sk-example", env=server.env()
                )
                assert done.exit_code == 0, (arguments, done.output, done.exception)
                for made in re.finditer(r"\b(bk|key|mnt|payout)_[0-9a-f]{16}", done.output):
                    ids.setdefault(f"{made[1]}_0123456789abcdef", made[0])


@pytest.mark.parametrize("line", ["book smol", "book smol --duration 1h --fast", "top --interval soon", "key make"])
def test_a_wrong_example_would_fail(line):
    with pytest.raises(Exception, match=r"duration|--fast|valid number|make"):
        parse(line.split())


def drift(page):
    """Lists the differences between the reference page and the commands.

    A row of the table speaks for the commands in its first cell, and the text below the table for all of them.
    """
    lines = page.partition("## Commands")[2].partition("\n## ")[0].splitlines()
    general = set(re.findall(FLAG, " ".join(line for line in lines if not line.startswith("|"))))
    problems = [f"no command has {flag}" for flag in general - set().union(*map(flags_of, COMMANDS.values()))]
    listed = {"": set()}
    for row in (line for line in lines if line.startswith("| `")):
        spans = re.findall(r"`([a-z][a-z-]*(?: \[?[a-z][a-z-]*\b)?)[^`]*`", row.split(" | ")[0])
        names, flags = {span.replace("[", "") for span in spans}, set(re.findall(FLAG, row))
        problems += [f"there is no command {name}" for name in names - COMMANDS.keys()]
        real = set().union(*(flags_of(COMMANDS[name]) for name in names & COMMANDS.keys()))
        problems += [f"{', '.join(sorted(names))} has no {flag}" for flag in flags - real]
        for name in names:
            listed.setdefault(name, set()).update(flags)
    for name, command in COMMANDS.items():
        if name not in listed and not hasattr(command, "commands"):
            problems.append(f"{name} is missing")
        known = listed.get(name, set()) | general
        problems += [f"{name} {min(option)} is missing" for option in options_of(command) if not option & known]
    return sorted(problems)


def test_the_reference_has_every_command_and_flag_and_no_other():
    page = (ROOT / "docs/reference.md").read_text()
    assert drift(page) == []
    assert drift(page.replace("--undo", "--redo")) == ["drain --undo is missing", "drain has no --redo"]
    assert drift(page.replace("`model reset", "`model wipe")) == [
        "model reset is missing",
        "there is no command model wipe",
    ]
