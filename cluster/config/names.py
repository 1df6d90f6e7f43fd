"""Resolves the names that clients send to the models that serve them, and finds the names that do not agree."""

from collections.abc import Collection, Iterator

from cluster.config.models import ModelConfig


def index_names(models: Collection[ModelConfig]) -> dict[str, str]:
    """Maps every name that clients may send to its model's own name."""
    own = {model.name: model.name for model in models}
    return own | {name: model.name for model in models for name in model.other_names if name not in own}


def name_problems(models: Collection[ModelConfig]) -> Iterator[str]:
    """Yields a description, with its cure, of each name that these models use in ways that cannot all hold."""
    owners: dict[str, ModelConfig] = {}
    for model in models:
        if model.name in owners:
            yield f"two models are named {model.name!r}. Rename one"
        owners[model.name] = model
    for model in models:
        for name in model.other_names:
            if name in owners:
                yield f"{name!r} cannot name the model {model.name}, as it already names {owners[name].name}. Remove it"
            owners.setdefault(name, model)
