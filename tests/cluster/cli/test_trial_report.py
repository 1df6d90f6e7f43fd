import socket

import pytest

from cluster.cli.trial.report import Finding, Report


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("Engine m@GPU-0a1b2c3d-1111-2222-3333-444455556666 ended.", "Engine m@<gpu> ended."),
        ("Cannot reach https://user:pass@mirror.example.org/x or 10.1.2.3:80", "Cannot reach <url> or <address>:80"),
        ("No file '/home/someone/models/x.gguf', nor ~/y", "No file '<path>', nor <path>"),
        ("On cpu-rack7 and rack7.example.org", "On cpu-<private> and <private>"),
        ("The token hf_0123456789 may not read acme/unreleased", "The token <private> may not read <private>"),
        ("vllm 0.35.0 made 12.5 tokens/s with 1.5 GiB", "vllm 0.35.0 made 12.5 tokens/s with 1.5 GiB"),
    ],
)
def test_a_report_keeps_nothing_that_names_the_machine_or_its_user(monkeypatch, said, kept):
    monkeypatch.setattr(socket, "gethostname", lambda: "rack7.example.org")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    (report := Report(["acme/unreleased"])).add("check", Finding("failed", said))
    assert report.checks == [{"check": "check", "verdict": "failed", "detail": kept}]
