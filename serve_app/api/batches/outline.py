"""Finds what is wrong across a file's lines as they are stored, and later what keeps the file from being a batch."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

from cluster.common.errors import Refusal, TooLarge
from cluster.common.event_loop import in_slices
from cluster.protocol.batches import BatchEndpoint, LineProblem
from cluster.protocol.snapshot import Route
from serve_app.api.batches.lines import MOST_PROBLEMS, MOST_REQUESTS, CheckedPart, Request, problem_on
from serve_app.api.batches.store import FileOutline


@dataclass
class OutlineBuilder:
    problems: list[LineProblem] = field(default_factory=list)
    index: bytearray = field(default_factory=bytearray)
    next_line: int = 1
    _first: Request | None = None
    _line_by_id: dict[str, int] = field(default_factory=dict)
    _lines_by_url: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    async def add(self, part: CheckedPart) -> None:
        self.problems += part.problems
        self.index += part.entries
        self.next_line += part.lines
        async for request in in_slices(part.requests, 500):
            self._add(request)

    def outline(self) -> FileOutline:
        return FileOutline(
            requests=len(self._line_by_id),
            model=self._first.model if self._first else "",
            model_line=self._first.line if self._first else None,
            lines_by_url=self._lines_by_url,
            problems=_earliest(self.problems),
        )

    def _add(self, request: Request) -> None:
        line, self._first = request.line, self._first or request
        if (earlier := self._line_by_id.setdefault(request.custom_id, line)) != line:
            message = f"Line {earlier} has the same custom_id. Give each request its own."
            self.problems.append(problem_on(line, "duplicate_custom_id", message, "custom_id"))
        elif request.model != self._first.model:
            message = f"It names another model than line {self._first.line}. Make one batch for each model."
            self.problems.append(problem_on(line, "mismatched_model", message, "body.model"))
        if len(lines := self._lines_by_url[request.url]) < MOST_PROBLEMS:
            lines.append(line)
        if len(self._line_by_id) > MOST_REQUESTS:
            message = f"A file may hold {MOST_REQUESTS} requests, and line {line} is one more. Split it."
            raise TooLarge("file_too_large", message, param="file")


def batch_problems(
    outline: FileOutline, endpoint: BatchEndpoint, find_route: Callable[[str], Route]
) -> tuple[LineProblem, ...]:
    """Returns the first reasons why a file cannot be a batch to this endpoint. `find_route` may refuse its model."""
    if outline.model_line is None:
        return outline.problems or (LineProblem(code="empty_file", message="The file holds no requests."),)
    elsewhere = chain(*(lines for url, lines in outline.lines_by_url.items() if url != endpoint))
    message = f"Its url is not the batch's endpoint, {endpoint}."
    problems = [*outline.problems, *(problem_on(line, "mismatched_url", message, "url") for line in elsewhere)]
    try:
        route = find_route(outline.model)
    except Refusal as refusal:
        problems.append(problem_on(outline.model_line, refusal.code, refusal.message, "body.model"))
    else:
        if endpoint in outline.lines_by_url and route.task != ("embed" if endpoint == "/v1/embeddings" else "generate"):
            message = f"The task of {route.model} is to {route.task}, so it does not serve {endpoint}."
            problems.append(problem_on(outline.model_line, "wrong_endpoint", message, "body.model"))
    return _earliest(problems)


def _earliest(problems: list[LineProblem]) -> tuple[LineProblem, ...]:
    return tuple(sorted(problems, key=lambda problem: problem.line or 0)[:MOST_PROBLEMS])
