"""Reads LiteLLM's files, and collects what cannot be carried over. No message quotes a value, which may be a secret."""

import json
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import yaml

from cluster.common.errors import Invalid
from cluster.common.text import one_line
from cluster.common.units import MIB

Table = dict[Any, Any]

_MOST_YAML_MIB, _MOST_JSON_MIB = 4, 256
_SUBJECTS_SHOWN = 8


class Notes:
    """Lists what was left out or changed. Each remark is given once, with all that it applies to."""

    def __init__(self) -> None:
        self._subjects: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, subject: object, remark: str) -> None:
        self._subjects[remark][str(subject)] = None

    def __iter__(self) -> Iterator[str]:
        for remark, subjects in self._subjects.items():
            names = list(subjects)
            for start in range(0, len(names), _SUBJECTS_SHOWN):
                yield one_line(f"{', '.join(names[start : start + _SUBJECTS_SHOWN])}: {remark}")


def read_config(path: Path) -> Table:
    """Merges a file with those that it includes, as LiteLLM does: lists are joined, and other values are replaced."""
    merged: Table = {}
    waiting, seen = [path], set()
    while waiting:
        if (file := waiting.pop()).resolve() in seen:
            continue
        seen.add(file.resolve())
        document = parse_yaml(str(file), _read(file, _MOST_YAML_MIB))
        waiting += [file.parent / str(name) for name in reversed(as_items(document.pop("include", None)))]
        for key, value in document.items():
            both_lists = isinstance(value, list) and isinstance(merged.get(key), list)
            merged[key] = merged[key] + value if both_lists else value
    return merged


def read_json(path: Path) -> Any:
    return parse_json(str(path), _read(path, _MOST_JSON_MIB))


def parse_json(name: str, content: bytes) -> Any:
    try:
        json.dumps(parsed := json.loads(content), ensure_ascii=False).encode()  # It refuses half a surrogate pair.
        return parsed
    except (ValueError, RecursionError) as error:
        place = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        message = f"{name} is not valid JSON{place}. Save each of LiteLLM's answers whole, in its own file."
        raise refusal(message) from None


def parse_yaml(name: str, content: bytes) -> Table:
    """This is the parser that LiteLLM uses. Unlike Slotbook's own, it lets a repeated key replace the first."""
    try:
        document = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        place = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise refusal(f"{name} is not valid YAML in UTF-8{place}. Give the file as LiteLLM reads it.") from None
    if not isinstance(document, dict):
        raise refusal(f"{name} holds no configuration. It should have keys such as `model_list:`.")
    return as_table(document.get("proxy_config") or document)  # Helm's values have it under this key.


def refusal(message: str) -> Invalid:
    return Invalid("invalid_import", message)


def as_table(value: object) -> Table:
    """Returns a table's keys that have a value. Anything but a table has none."""
    return {key: one for key, one in value.items() if one is not None} if isinstance(value, dict) else {}


def as_items(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_number(value: object, name: str) -> Decimal:
    """Reads a number, which LiteLLM also takes as text. It raises ValueError for anything else."""
    try:
        if 0 <= (number := Decimal(str(value) if isinstance(value, str | int | float) else "")) < 10**12:
            return number
    except InvalidOperation:
        pass
    raise ValueError(f"its {name} should be a number, such as 0.5")


def as_amount(number: Decimal) -> str:
    return f"{round(number, 9).normalize():f}"


def _read(path: Path, most_mib: int) -> bytes:
    with path.open("rb") as file:
        if len(content := file.read(most_mib * MIB + 1)) > most_mib * MIB:
            raise refusal(f"{path} is larger than {most_mib} MiB. Check that it is the right file.")
    return content
