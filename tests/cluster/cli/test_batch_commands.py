"""`slotbook batch` sends a file, survives Ctrl+C, and writes the results in the file's order."""

import codecs
import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cluster.cli import batches
from cluster.cli.main import app
from cluster.common.paths import Paths
from tests.support.batch_files import jsonl, request_line
from tests.support.builders import gpu, model
from tests.support.standalone import OPERATOR_KEY, Standalone

NAMES = [f"q{number}" for number in range(12, 0, -1)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("batch"), [model(args=["--step-ms", "0"]), model("held", min_replicas=0)]
    models.append(model("huge", gib=100))
    with Standalone(Paths(folder, folder / "cache"), [gpu("a")], models=models) as server:
        yield server


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batches, "_POLL_EVERY_S", 0.05)
    tenant = server.tenant()

    def run(command, status=0, key=tenant.key):
        done = CliRunner().invoke(app, shlex.split(command), env=server.env(key))
        assert done.exit_code == status, (done.output, done.exception)
        return f"{done.output}{done.exception or ''}"

    return run


def results(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def test_after_ctrl_c_the_same_command_attaches_and_writes_the_results_in_order(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    lines = (request_line(name, name * 200, max_tokens=2 if name != "q7" else "two") for name in NAMES)
    Path("evals.jsonl").write_bytes(codecs.BOM_UTF8 + jsonl(lines).replace(b"\n", b"\r\n"))
    with monkeypatch.context() as patched:
        patched.setattr(batches, "_wait", interrupt)
        assert "The batch goes on" in run("batch evals.jsonl", 130)
    said = run("batch evals.jsonl", 1)
    assert ("This file was sent at" in said, "11 of 12 answered, 1 failed" in said) == (True, True)
    written = results("evals.results.jsonl")
    assert [(one["custom_id"], one["response"]["status_code"]) for one in written] == [
        (name, 400 if name == "q7" else 200) for name in NAMES
    ]

    (batch,) = json.loads(run("batches --json"))["data"]
    run(f"batch {batch['id']} --output again.jsonl", 1)
    assert results("again.jsonl") == written
    assert "exists already" in run("batch evals.jsonl", 1)
    assert "evals.jsonl" not in run("files")
    assert batch["output_file_id"] not in run(f"files --delete {batch['output_file_id']}")
    assert batch["id"] not in run("batch evals.jsonl --no-wait")


def test_the_endpoint_comes_from_the_file_and_a_whole_success_exits_with_0(run):
    Path("plain.jsonl").write_bytes(request_line("a", url="/v1/completions", max_tokens=2))
    run("batch plain.jsonl")
    assert results("plain.results.jsonl")[0]["response"]["body"]["object"] == "text_completion"


def test_what_cannot_work_is_refused_before_anything_runs(run):
    Path("bad.jsonl").write_bytes(jsonl([request_line("a"), b"", b"{"]))
    for command, said in {
        "batch bad.jsonl": "Line 3: It is not valid JSON",
        "batch absent.jsonl": "no file named",
        "batch bad.jsonl --output bad.jsonl": "cannot take the results",
        "batch bad.jsonl --output absent/results.jsonl": "cannot be written",
        "batch bad.jsonl --cancel": "No batch of",
    }.items():
        assert said in run(command, 1)
    assert "There are no files" in run("files")


def test_the_operator_cancels_a_batch_and_its_tenant_gets_a_line_for_each_request(run):
    Path("long.jsonl").write_bytes(jsonl(request_line(name, model="held", max_tokens=3000) for name in NAMES))
    batch = run("batch long.jsonl --no-wait").split()[-1]
    assert batch in run("batches", key=OPERATOR_KEY)
    run(f"batch {batch} --cancel", key=OPERATOR_KEY)
    assert "Cancelled: " in run("batch long.jsonl --cancel")
    assert [one["custom_id"] for one in results("long.results.jsonl")] == NAMES


def test_a_batch_that_waits_for_a_model_that_cannot_load_says_why(server, run, monkeypatch):
    def note(text, note=batches.note):
        note(text)
        if "unavailable" in text:
            raise KeyboardInterrupt

    monkeypatch.setattr(batches, "note", note)
    Path("evals.jsonl").write_bytes(jsonl([request_line("a", model="huge")]))
    said = run("batch evals.jsonl", 130)
    problem = said.partition("huge is unavailable. ")[2].splitlines()[0]
    assert problem
    assert problem in server.tenant().chat("huge").json()["error"]["message"]
    assert "Cancelled: 0 of 1 answered" in run("batch evals.jsonl --cancel")
