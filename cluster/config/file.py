"""Reads the configuration file, and reports each mistake in it with its key, its line and a cure."""

import difflib
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from cluster.common.errors import Invalid, SlotbookError
from cluster.common.paths import expand_user
from cluster.common.units import MIB
from cluster.config.models import ModelConfig
from cluster.config.schema import Config

DEFAULT_CONFIG = Path(__file__).with_name("default.yaml")

_MAX_FILE_BYTES = MIB
_PROBLEMS_SHOWN = 5
_EXPECTED = {
    "string_type": "should be text (put it in quotes)",
    "int_parsing": "should be a whole number, in digits only",
    "tuple_type": "should be a list, each item starting with a dash",
    "model_type": "should be a table of keys",
}
"""Replaces the wording of these types of pydantic error, which speaks of Python's types."""


def load_config(path: Path | None) -> Config:
    """Reads and validates the file, or the default configuration if `path` is None."""
    path = expand_user(path or DEFAULT_CONFIG)
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise SlotbookError(f"{path} is larger than 1 MiB. Check that it is the configuration file.")
    document = _parse(path, content, "safe")
    if not isinstance(document, dict):
        raise SlotbookError(f"{path} holds no configuration. It should have keys such as `models:`.")
    try:
        return Config.model_validate(document, context={"folder": path.absolute().parent})
    except ValidationError as error:
        with_lines = _parse(path, content, "rt")
        problems = [
            f"{dotted(problem['loc'])} (line {_line_of(problem['loc'], with_lines)}): {_describe(problem, Config)}"
            for problem in error.errors()
        ]
        rest = len(problems) - _PROBLEMS_SHOWN
        more = f" And {rest} more." if rest > 0 else ""
        raise SlotbookError(f"In {path}: {' '.join(problems[:_PROBLEMS_SHOWN])}{more}") from None


def model_from_settings(name: str, source: str | None, settings: Sequence[str], folder: Path) -> ModelConfig:
    """Builds a model from the command line."""
    return model_from_keys({"name": name, "source": source} | keys_from_settings(settings), folder)


def keys_from_settings(settings: Sequence[str]) -> dict[str, Any]:
    """Reads settings of the form KEY=VALUE. The value is written as in the file, and a key may be a dotted path."""
    keys: dict[str, Any] = {}
    for setting in settings:
        path, equals, value = setting.partition("=")
        if not (equals and (steps := re.findall(r"[^.\[\]\s]+", path))):
            raise SlotbookError(f"{setting} has no value. Write KEY=VALUE, as in slots=8.")
        table = keys
        for step in steps[:-1]:
            if not isinstance(table := table.setdefault(step, {}), dict):
                raise SlotbookError(f"{step} is given both a value and keys within it. Give one or the other.")
        table[steps[-1]] = _parse(path, value.encode(errors="surrogateescape"), "safe")
    return keys


def model_from_keys(keys: Mapping[str, object], folder: Path | None = None) -> ModelConfig:
    try:
        return ModelConfig.model_validate(keys, context={"folder": folder})
    except ValidationError as error:
        key = dotted((problem := error.errors()[0])["loc"])
        message = f"{key or keys.get('name')}: {_describe(problem, ModelConfig)}"
        raise Invalid("invalid_value", message.encode(errors="replace").decode(), param=key or None) from None


def dotted(location: Sequence[str | int]) -> str:
    """Writes the location of a validation error as a path, such as `models[0].slots`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")


def _parse(path: Path | str, content: bytes, loader: str) -> Any:
    """Parses YAML. The `safe` loader gives plain values, and `rt` gives values that know their lines."""
    try:
        return YAML(typ=loader, pure=True).load(io.BytesIO(content))
    except ReaderError:
        raise SlotbookError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (ValueError, TypeError, RecursionError) as error:  # A date with no such month is one cause.
        raise SlotbookError(f"{path} is not valid YAML: {error}. Put the value in quotes.") from None
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        raise SlotbookError(
            f"In {path}, line {line} is not valid YAML: {' '.join(str(error.problem).split())}. "
            "Use plain spaces, not tabs or non-breaking ones; give each key once; quote text that holds a colon."
        ) from None


def _describe(problem: ErrorDetails, root: type[BaseModel]) -> str:
    """Rewords one of pydantic's errors for someone who writes YAML."""
    location = problem["loc"]
    if problem["type"] == "extra_forbidden":
        known = list(_section_at(root, location[:-1]).model_fields)
        close = difflib.get_close_matches(str(location[-1]).lower(), known, n=1)
        cure = f"Did you mean {close[0]}?" if close else f"The keys here are {', '.join(known)}."
        return f"unknown key. {cure}"
    if problem["type"] == "value_error":
        return f"{problem['ctx']['error']}."
    if problem["type"] == "missing":
        return "this key is required. Add it."
    expected = _EXPECTED.get(problem["type"]) or problem["msg"].removeprefix("Input ")
    return f"{expected}, but is {problem['input']!r:.60}."


def _section_at(root: type[BaseModel], location: Sequence[str | int]) -> type[BaseModel]:
    """Returns the class of the section at `location`, whose keys can then be suggested."""
    section: Any = root
    for step in location:
        section = get_args(section)[0] if isinstance(step, int) else section.model_fields[step].annotation
        section = get_args(section)[0] if isinstance(section, UnionType) else section  # The section is optional.
    return section  # type: ignore[no-any-return]


def _line_of(location: Sequence[str | int], node: Any) -> int:
    """Returns the line of the deepest part of `location` that the file has."""
    line = 0
    for step in location:
        positions = getattr(getattr(node, "lc", None), "data", None) or {}
        if step not in positions:
            break
        line, node = positions[step][0], node[step]
    return line + 1
