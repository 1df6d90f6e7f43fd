"""Collects the trial's findings, and keeps out of them whatever would identify the machine or its user."""

import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cluster.cli.output import note
from cluster.common.errors import explain

Verdict = Literal["ok", "note", "failed"]
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|PROXY|ENDPOINT", re.IGNORECASE)
_SHORTEST_SECRET = 6
_IDENTIFYING = {
    r"GPU-[0-9a-f-]{36}": "<gpu>",
    r"\b[a-z][a-z0-9+]*://\S+": "<url>",
    r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?!\.?\d)": "<address>",
    r"(?<![\w/])~?(/[^\s/'\"]+)+": "<path>",
}


class Finding(NamedTuple):
    verdict: Verdict
    detail: str
    figures: Mapping[str, Any] = {}
    """These are numbers and Slotbook's own words. Only the detail may quote anything, and it is redacted."""


class Report:
    def __init__(self, private: Iterable[str]) -> None:
        """`private` has the texts that the configuration makes private, such as a model's source."""
        self.checks: list[dict[str, Any]] = []
        secrets = (v for name, v in os.environ.items() if _SECRET_NAME.search(name) and len(v) >= _SHORTEST_SECRET)
        host = socket.gethostname()
        self._private = sorted({*private, *secrets, host, host.split(".")[0], Path.home().name} - {""}, key=len)[::-1]

    def add(self, check: str, finding: Finding) -> None:
        """Shows the finding as it is, and keeps it redacted."""
        note(f"{finding.verdict:<7}{check}: {finding.detail}")
        detail = finding.detail
        for pattern, stand_in in _IDENTIFYING.items():
            detail = re.sub(pattern, stand_in, detail)
        for text in self._private:
            detail = re.sub(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", "<private>", detail)
        self.checks.append({"check": check, "verdict": finding.verdict, "detail": detail, **finding.figures})

    @contextmanager
    def failing(self, check: str) -> Iterator[None]:
        """Reports any error in the block as this check's failure, since the trial looks for what nobody foresaw."""
        try:
            yield
        except Exception as error:
            self.add(check, Finding("failed", explain(error)))

    @property
    def failed(self) -> list[str]:
        return [check["check"] for check in self.checks if check["verdict"] == "failed"]
