"""The probe of the step model runs wherever PyTorch does. Its errors are timed, so a person judges them."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests.support.locations import ROOT


def test_the_step_model_needs_nothing_that_must_be_installed():
    program = "from cluster.perf.step_model import StepModel; print(StepModel((0.5,), 0, 0, 0).step_s(1))"
    assert subprocess.check_output([sys.executable, "-S", "-c", program], cwd=ROOT) == b"0.5\n"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_it_reports_an_error_for_each_point_that_was_left_out():
    report = json.loads(subprocess.check_output([sys.executable, "-m", "tests.gpu.step_probe"], cwd=ROOT))
    print(json.dumps(report, indent=1))
    assert {point["kind"] for point in report["points"]} == {"batch", "context", "prompt"}
    assert all(point["ms"] > 0 and point["error"] > -1 for point in report["points"])
