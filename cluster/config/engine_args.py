"""Reads a model's `engine_args`, in any of the forms in which operators write command-line flags."""

import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from cluster.common.errors import SlotbookError

_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def to_arguments(written: object) -> list[str]:
    """Returns the arguments given by a command line, a list, or a table of flags as in vLLM's own YAML."""
    if isinstance(written, str):
        return shlex.split(written.replace("\\\n", " "))
    if isinstance(written, dict):
        return [argument for flag, value in written.items() for argument in _flag(str(flag), value)]
    if isinstance(written, list | tuple):
        return [argument for item in written for argument in _item(item)]
    raise ValueError("should be a list of arguments, a table of flags or one command line")


def flag_name(argument: str) -> str:
    """Returns the flag of an argument without its value, so that `--max_num_seqs=8` gives `--max-num-seqs`."""
    return argument.partition("=")[0].replace("_", "-")


def flag_value(arguments: Sequence[str], *flags: str) -> str | None:
    """Returns the value last given to any of `flags`. It is "" for a flag without a value, and None if absent."""
    value = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if flag_name(argument) in flags:
            value = argument.partition("=")[2] or ("" if following.startswith("-") else following)
    return value


def with_flags(arguments: Sequence[str], table: Mapping[str, object]) -> list[str]:
    """Returns the arguments with the table's flags in the place of their own. A flag that is None is taken out."""
    named = {_switch(_flag(name, True)[0]) for name in table}
    kept, is_replaced = [], False
    for argument in arguments:
        if re.match(r"-+[a-zA-Z]", argument):
            is_replaced = _switch(argument) in named
        kept += [] if is_replaced else [argument]
    return kept + to_arguments({name: value for name, value in table.items() if value is not None})


def _switch(argument: str) -> str:
    return flag_name(argument).lstrip("-").removeprefix("no-")


def flag_number(arguments: Sequence[str], *flags: str) -> float | None:
    """Returns the value of a flag as a number, which may end in a letter as vLLM's sizes do."""
    if not (text := flag_value(arguments, *flags)):
        return None
    with suppress(ValueError):
        number = float(text[:-1]) * _MULTIPLES[text[-1]] if text[-1] in _MULTIPLES else float(text)
        if 0 <= number < math.inf:
            return number
    raise SlotbookError(f"{flags[0]} in the model's engine_args needs a number, not {text!r}.")


def has_flag(arguments: Sequence[str], flags: Sequence[str]) -> bool:
    """Says whether any of the flags is given, also with one of its keys as in `--speculative-config.method`."""
    return any(flag_name(argument).partition(".")[0] in flags for argument in arguments)


def _flag(name: str, value: object) -> list[str]:
    flag = name if name.startswith("-") else f"--{name.replace('_', '-')}"
    if value is True or value is None:
        return [flag]
    if value is False:
        return [f"--no-{flag.lstrip('-')}"]
    return [flag, *map(_text, value if isinstance(value, list) else [value])]


def _item(item: object) -> list[str]:
    # People write "--seed 1" as one item, as they would on a command line.
    text = _text(item)
    flag, space, value = text.partition(" ")
    return [flag, value.strip()] if space and flag.startswith("-") and "=" not in flag else [text]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
