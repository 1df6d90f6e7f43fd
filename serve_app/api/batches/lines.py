"""Checks the lines of one part of an uploaded file, and says where its requests are. It runs in a worker process."""

import codecs
import zlib
from typing import NamedTuple, get_args

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Invalid, Refusal
from cluster.protocol.batches import BatchEndpoint, LineProblem
from serve_app.api.batches.store import IndexEntry
from serve_app.common.bodies import require_within_limits

MOST_PROBLEMS = 20
MOST_REQUESTS = 50_000

_LONGEST_ID, _LONGEST_MODEL = 512, 256
_PROMPT_FIELDS = ("tools", "instructions", "messages", "prompt", "input")
"""A chat template puts these before the model in this order, whatever their order in the file."""
_PREFIX_ENDS = [int(256 * 1.25**step) for step in range(40)]


class Request(NamedTuple):
    line: int
    custom_id: str
    url: str
    model: str


class CheckedPart(NamedTuple):
    requests: list[Request]
    problems: list[LineProblem]
    entries: bytes
    """The part's lines of the file's index."""
    lines: int
    """This many lines end in the part."""


def problem_on(line: int, code: str, message: str, param: str | None = None) -> LineProblem:
    return LineProblem(code=code, message=f"Line {line}: {message}", line=line, param=param)


def wrong_format(beginning: bytes) -> LineProblem | None:
    """Recognises a file that is not JSON Lines at all, whose every line would otherwise be reported as bad."""
    if b"\0" in beginning[:4]:
        return problem_on(1, "invalid_encoding", "The file is in UTF-16 or UTF-32, or is not text. Save it as UTF-8.")
    text = beginning.removeprefix(codecs.BOM_UTF8).lstrip()
    if text.startswith(b"["):
        return problem_on(1, "invalid_json_line", "The file is a JSON array. Write one object on each line instead.")
    if text.startswith((b"{\n", b"{\r")):
        return problem_on(1, "invalid_json_line", "The file is indented JSON. Write each request on one line instead.")
    return None


def check_part(content: bytes, part: int, first_line: int, longest: int, is_mid_line: bool) -> CheckedPart:
    """With `is_mid_line` the part begins with the rest of a line that was reported as too long."""
    requests, problems, index, end = list[Request](), list[LineProblem](), bytearray(), 0
    lines = content.splitlines(keepends=True)
    for number, whole in enumerate(lines, first_line):
        end += len(whole)
        rest = whole.removeprefix(codecs.BOM_UTF8)  # Files that were joined have one mark each.
        line = rest.rstrip(b"\r\n")
        if (is_mid_line and number == first_line) or (len(line) <= longest and not line.strip()):
            continue
        try:
            parsed = _parse(line, longest)
        except Refusal as refusal:
            problems.append(problem_on(number, refusal.code, refusal.message, refusal.param))
            if len(problems) == MOST_PROBLEMS:
                break
            continue
        custom_id, body = parsed["custom_id"], parsed["body"]
        requests.append(Request(number, custom_id, parsed["url"], body["model"]))
        entry = IndexEntry(custom_id, number, part, end - len(rest), len(line), zlib.crc32(line), _prefix(body))
        index += orjson.dumps(tuple(entry), option=orjson.OPT_APPEND_NEWLINE)
    return CheckedPart(requests, problems, bytes(index), len(lines) - (not content.endswith((b"\n", b"\r"))))


def _parse(line: bytes, longest: int) -> Json:
    if len(line) > longest:
        raise Invalid("line_too_long", f"It is longer than the limit of {longest} bytes for one request.")
    require_within_limits(line)
    try:
        parsed = orjson.loads(line.decode())
    except UnicodeDecodeError:
        raise Invalid("invalid_encoding", "It is not in UTF-8. Save the file as UTF-8.") from None
    except orjson.JSONDecodeError as error:
        raise Invalid("invalid_json_line", f"It is not valid JSON at column {error.colno}: {error.msg}.") from None
    if not isinstance(parsed, dict):
        raise Invalid("invalid_json_line", "It must be a JSON object with custom_id, method, url and body.")
    if not isinstance(name := parsed.get("custom_id"), str) or not 0 < len(name.encode()) <= _LONGEST_ID:
        raise _wrong("custom_id", f"a string of 1 to {_LONGEST_ID} bytes")
    if parsed.get("method", "POST") != "POST":
        raise _wrong("method", "POST")
    if parsed.get("url") not in (urls := get_args(BatchEndpoint)):
        raise _wrong("url", f"one of {', '.join(urls)}")
    if not isinstance(body := parsed.get("body"), dict):
        raise _wrong("body", "an object")
    if not isinstance(model := body.get("model"), str) or not 0 < len(model) <= _LONGEST_MODEL:
        raise _wrong("body.model", "the name of a model")
    return parsed


def _wrong(param: str, wanted: str) -> Invalid:
    return Invalid("invalid_value", f"{param} must be {wanted}.", param=param)


def _prefix(body: Json) -> str:
    """Each hash covers a quarter more than the last, so at most a fifth of a common prefix goes unnoticed."""
    prompt = memoryview(orjson.dumps([body.get(field) for field in _PROMPT_FIELDS]))
    return "".join(f"{zlib.crc32(prompt[:end]) & 0xFFFF:04x}" for end in _PREFIX_ENDS if end <= len(prompt))
