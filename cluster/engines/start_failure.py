"""Finds in an engine's log why it did not start.

An engine reports the root cause first. Each layer above then adds that the one below it failed, so the last lines,
and in vLLM the last hundred, say nothing of use.
"""

import re
from typing import NamedTuple

_PREFIX = re.compile(r"(?:\([\w-]+ pid=\d+\) ?)?(?:\[rank\d+\]: ?)?(?:([A-Z]+) [\d-]+ [\d:.]+ \[\S+\] ?)?")
"""vLLM puts the process, and for a logged line the level, time and source, before each line."""
_FATAL = ("failed to start.", "hit an exception.")
"""vLLM's engine and workers announce a fatal exception so. One before that, as from a plugin, was survived."""
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\w*: \S")
_ERROR = re.compile(r"(?:[\d.]+ E|(?:[\w .-]+: )?error:) (.+)")
"""This matches what llama.cpp logs as an error, and a complaint about the command line."""
_MOST_LINES, _LONGEST_LINE = 3, 500

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|ALLOC_FAILED|failed to allocate|insufficient memory|can't allocate memory"
    r"|less than (desired|requested)",
    re.IGNORECASE,
)
_LONGEST_CONTEXT = re.compile(r"estimated maximum model length is (\d+)")
_CURES = {
    _LONGEST_CONTEXT: "Lower its context to that length.",
    re.compile(
        r"unknown model architecture"
    ): "This llama.cpp is older than the model. Put a newer llama-server on PATH.",
    _OUT_OF_MEMORY: "Lower its context or slots, choose smaller weights, or end what else uses that memory.",
    re.compile(r"nvcc|ninja|CUDA_HOME|C compiler|Python\.h|driver.* (too old|insufficient)|no kernel image"): (
        "Run `slotbook doctor` on that node, which says what to install."
    ),
    re.compile(r"trust_remote_code"): "If you trust the model's own code, add --trust-remote-code to its engine_args.",
    re.compile(r"-parser|_parser"): "Correct its tool_parser or reasoning_parser, or set that to none.",
    re.compile(r""): "Correct its source, engine_args or size in the configuration.",
}


class StartFailure(NamedTuple):
    """The root cause of a failed start, in the engine's own words. It is empty if the log names none."""

    cause: str

    @property
    def is_out_of_memory(self) -> bool:
        return _OUT_OF_MEMORY.search(self.cause) is not None

    @property
    def longest_context(self) -> int | None:
        """vLLM names this if its pool cannot hold one whole context, as when a model's layers were misjudged."""
        found = _LONGEST_CONTEXT.search(self.cause)
        return int(found[1]) if found else None

    def blames(self, pattern: str) -> bool:
        """Says whether the cause names a feature, for another reason than a lack of memory."""
        return not self.is_out_of_memory and re.search(pattern, self.cause, re.IGNORECASE) is not None

    @property
    def cure(self) -> str:
        return next(cure for sign, cure in _CURES.items() if sign.search(self.cause))


def find_start_failure(log: str) -> StartFailure:
    """Takes the first exception that was more than a warning, with those raised from it, or else the first errors."""
    lines = []
    for line in log.splitlines():
        prefix = _PREFIX.match(line)
        assert prefix is not None
        if prefix[1] not in ("DEBUG", "INFO", "WARNING") and (text := line[prefix.end() :].rstrip()):
            lines.append(text)
    fatal_at = next((number for number, line in enumerate(lines) if line.endswith(_FATAL)), 0)
    found = (
        _first_exceptions(lines[fatal_at:]) or [error[1] for error in map(_ERROR.match, lines) if error][:_MOST_LINES]
    )
    return StartFailure(" ".join(f"{' '.join(text.split())[:_LONGEST_LINE].rstrip('.')}." for text in found))


def _first_exceptions(lines: list[str]) -> list[str]:
    """Returns the last exceptions of the first chain. Each may go on in indented lines, as pydantic's do."""
    chain: list[str] = []
    in_message = False
    for line in lines:
        if line.startswith(("The above exception", "During handling")):
            in_message = False
        elif in_message and not re.match(r"  (?!File)", line):
            break
        elif in_message:
            chain[-1] += line
        elif in_message := bool(_EXCEPTION.match(line)):
            chain.append(line)
    return chain[-_MOST_LINES:]
