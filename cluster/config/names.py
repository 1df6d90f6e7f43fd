"""Resolves the names that clients send to the models that serve them, and finds the names that do not agree."""

from collections.abc import Collection, Iterator, Mapping

from cluster.config.models import MOST_FALLBACKS, ModelConfig


def index_names(models: Collection[ModelConfig]) -> dict[str, str]:
    """Maps each model's name and aliases to its own name. Adapters are not among them, since they can be private."""
    own = {model.name: model.name for model in models}
    return own | {name: model.name for model in models for name in model.aliases if name not in own}


def name_problems(models: Collection[ModelConfig]) -> Iterator[str]:
    """Yields a description, with its cure, of each name that these models use in ways that cannot all hold."""
    owners: dict[str, ModelConfig] = {}
    for model in models:
        if model.name in owners:
            yield f"two models are named {model.name!r}. Rename one"
        owners[model.name] = model
    for model in models:
        for name in (*model.aliases, *model.adapters):
            if name in owners:
                yield f"{name!r} cannot name the model {model.name}, as it already names {owners[name].name}. Remove it"
            owners.setdefault(name, model)
    for model in models:
        for name in model.fallbacks:
            if name in owners and name in owners[name].adapters:
                yield f"{model.name} cannot fall back to {name!r}, which is an adapter. Name a model"
            elif problem := fallback_problem(model, owners.get(name)):
                yield f"{model.name} cannot fall back to {name!r}, {problem}"


def fallback_order(model: ModelConfig, models: Mapping[str, ModelConfig], names: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the models to try in place of this one, each once: its own fallbacks, then theirs, and so on."""
    order = [model.name]
    for tried in order:  # The list grows while it is read.
        for name in models[tried].fallbacks:
            if name in names and names[name] not in order and not fallback_problem(model, models[names[name]]):
                order.append(names[name])
    return tuple(order[1 : MOST_FALLBACKS + 1])


def fallback_problem(model: ModelConfig, other: ModelConfig | None) -> str | None:
    if other is None:
        return "as there would be no such model. Take it out of fallbacks"
    if other is model:
        return "which is itself. Take it out of fallbacks"
    if other.task != model.task:
        return f"whose task is {other.task} and not {model.task}"
    if model.task == "embed" and not _has_same_weights(model, other):
        return "whose vectors would not match its own. Both need the same source, or providers with one served_name"
    return None


def _has_same_weights(one: ModelConfig, other: ModelConfig) -> bool:
    if one.source and other.source:
        return all(getattr(one, key) == getattr(other, key) for key in ("source", "revision", "quantization"))
    ours, theirs = ({m.source, *(p.served_name or m.name for p in m.providers)} - {None} for m in (one, other))
    return bool(ours & theirs)
