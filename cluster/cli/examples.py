"""The lines of a command's docstring that begin with `$ ` end its help, unwrapped so that they can be pasted."""

import inspect

import typer

_PROMPT = "$ "


def move_examples_last(group: typer.Typer, *own: str) -> None:
    """A group shows its `own`, or else the first of each of its commands."""
    firsts = []
    for command in group.registered_commands:
        lines = (inspect.getdoc(command.callback) or "").splitlines()
        examples = [line.removeprefix(_PROMPT) for line in lines if line.startswith(_PROMPT)]
        command.help = "\n".join(line for line in lines if not line.startswith(_PROMPT)).strip()
        command.epilog = _section(examples)
        firsts += examples[:1]
    group.info.epilog = _section(list(own) or firsts)


def _section(examples: list[str]) -> str:
    return "\n  ".join(["\b\nExamples:", *examples])
