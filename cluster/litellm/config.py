"""Turns LiteLLM's configuration into Slotbook's. A model group becomes a model, and its deployments its providers."""

import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from pydantic import BaseModel, Field
from ruamel.yaml import YAML

from cluster.config.models import MOST_ALIASES, MOST_FALLBACKS, ModelConfig, ProviderConfig
from cluster.config.names import fallback_problem
from cluster.litellm.deployments import MADE_UP_VARIABLE, Deployment, DeploymentReader
from cluster.litellm.files import Notes, Table, as_amount, as_items, as_table, refusal

_SECTIONS = ("general_settings", "litellm_settings", "router_settings")
"""Where two have the same key, the later one wins."""
_ALIAS_KEYS = ("model_alias_map", "model_group_alias")
_FALLBACK_KEYS = ("fallbacks", "context_window_fallbacks")
_CARRIED = {
    *("model_list", "data", "credential_list", *_SECTIONS),
    *(*_ALIAS_KEYS, *_FALLBACK_KEYS, "default_fallbacks", "default_max_parallel_requests"),
}
_ADVICE = {
    "master_key": "Slotbook has an operator's key of its own, and clients need a tenant's",
    "database_url": "`slotbook import litellm-keys` takes its teams and keys",
    "store_model_in_db": "for the models in the database, import the answer of LiteLLM's /model/info",
    "environment_variables": "export those that hold keys",
    "content_policy_fallbacks": "a request that a provider refuses for its content does not fall back",
    "drop_params": "Slotbook refuses a field that would change the answer, if the model cannot honour it",
    "include": "only the command `slotbook import litellm` follows it",
    "guardrails": "Slotbook does not filter prompts or answers",
}


class ConvertedConfig(BaseModel):
    config: dict[str, list[Table]]
    text: str = Field(description="The configuration as a file of YAML")
    variables: list[str] = Field(description="It takes its providers' keys from these")
    notes: list[str] = Field(description="What was left out or changed")


def convert_config(
    file: str, theirs: Table, price_list: Table, wanted: Iterable[str], environment: Mapping[str, str]
) -> ConvertedConfig:
    """`wanted` are names that clients send and that only a wildcard matches."""
    if not _deployments_in(theirs):
        raise refusal(f"{file} has no model_list. If the models are in LiteLLM's database, import its /model/info.")
    config = _ConfigConverter(theirs, price_list, environment, notes := Notes()).convert(wanted)
    if not config["models"]:
        remarks = "".join(f"\n- {remark}." for remark in notes)
        raise refusal(f"No model of {file} could be carried over, so nothing was written.{remarks}")
    writer, text = YAML(pure=True), io.StringIO()
    writer.indent(sequence=4, offset=2)
    writer.width = 1000
    writer.dump(config, text)
    providers = (provider for one in config["models"] for provider in one["providers"])
    variables = sorted({provider["api_key_env"] for provider in providers if "api_key_env" in provider})
    return ConvertedConfig(config=config, text=text.getvalue(), variables=variables, notes=list(notes))


def _deployments_in(config: Table) -> list[Table]:
    """LiteLLM's /model/info has them under `data`."""
    return list(map(as_table, as_items(config.get("model_list", config.get("data")))))


def access_groups(config: Table) -> dict[str, list[str]]:
    """Returns the models that each of LiteLLM's access groups stands for in a key's or a team's list."""
    groups = defaultdict(list)
    for entry in _deployments_in(config):
        for group in as_items(as_table(entry.get("model_info")).get("access_groups")):
            groups[str(group)].append(str(entry.get("model_name")))
    return groups


def usable_name(name: str) -> str:
    """Replaces what a model's name cannot hold. A wildcard is kept."""
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().strip()
    return re.sub(r"[^\w.:/@+*-]+", "-", unaccented).lstrip("_.:/@+-")[:128]


class _ConfigConverter:
    def __init__(self, config: Table, price_list: Table, environment: Mapping[str, str], notes: Notes) -> None:
        self._config, self._notes = config, notes
        self._reader = DeploymentReader(config, price_list, environment, notes)
        self._settings = {key: value for name in _SECTIONS for key, value in as_table(config.get(name)).items()}
        self._groups: dict[str, list[Table]] = defaultdict(list)
        for place, entry in enumerate(_deployments_in(config)):
            if isinstance(entry.get("model_name"), str | int | float):
                self._groups[str(entry["model_name"]).strip()].append(entry)
            else:
                notes.add(f"model_list[{place}]", "left out, since it has no model_name")
        self._models: dict[str, Table | None] = {}
        """Maps each name of LiteLLM's that has been looked up, an alias too, to its model if it has one."""
        self._taken: set[str] = set()

    def convert(self, wanted: Iterable[str]) -> Table:
        for name in (*(name for name in self._groups if "*" not in name), *wanted):
            self._model(name)
        for name in (name for name in self._groups if "*" in name):
            self._notes.add(name, "Slotbook serves only named models. Give each that clients use with --model NAME")
        self._add_aliases()
        self._add_fallbacks()
        self._note_the_rest()
        models = {model["name"]: model for model in self._models.values() if model}
        return {"models": [{key: value for key, value in model.items() if value} for model in models.values()]}

    def _model(self, name: str) -> Table | None:
        if name not in self._models:
            deployments = list(self._deployments(name))
            own_name = self._claim(name) if deployments else None
            self._models[name] = self._join(own_name, deployments) if own_name else None
        return self._models[name]

    def _deployments(self, name: str) -> Iterator[Deployment]:
        """Reads the group of that name, or else the group with the longest wildcard that matches it."""
        for pattern in sorted(self._groups, key=lambda pattern: (pattern != name, -len(pattern))):
            if "*" not in name and (found := re.fullmatch(re.escape(pattern).replace(r"\*", "(.+)", 1), name)):
                for entry in self._groups[pattern]:
                    try:
                        yield self._reader.read(name, entry, found[found.lastindex or 0])
                    except ValueError as reason:
                        part = "a deployment was " if len(self._groups[pattern]) > 1 else ""
                        self._notes.add(name, f"{part}left out, since {reason}")
                return
        self._notes.add(name, "left out, since model_list has no such model")

    def _claim(self, name: str) -> str | None:
        usable = usable_name(name)
        if not usable or "*" in usable or usable in self._taken or (usable != name and usable in self._groups):
            self._notes.add(name, "left out, since its name is taken, or cannot name a model")
            return None
        if usable != name:
            self._notes.add(name, f"a name has only letters, digits and _ . : / @ + -, so clients must send {usable}")
        self._taken.add(usable)
        return usable

    def _join(self, name: str, deployments: list[Deployment]) -> Table:
        kept: dict[tuple[str, str | None], Deployment] = {}
        for one in deployments:
            provider = ProviderConfig.model_validate(one.provider)
            if one.task != deployments[0].task or kept.setdefault((provider.url, provider.served_name), one) is not one:
                self._notes.add(name, "a deployment was left out, since it repeats a server or has another task")
            elif (variable := provider.api_key_env or "").startswith(MADE_UP_VARIABLE):
                self._notes.add(name, f"its api_key is in the file, and was not copied. Put it in {variable}")
        first = min(one.order for one in kept.values())
        priced = [one.prices for one in kept.values()]
        prices = max(priced, key=lambda prices: sum(prices.values()))
        if not prices:
            self._notes.add(name, "it has no prices, so it is free and no budget limits it. Set them, or give --prices")
        elif any(other != prices for other in priced):
            self._notes.add(name, "its deployments' prices differ, and tenants pay the highest")
        return {
            "name": name,
            "aliases": [],
            "task": None if deployments[0].task == "generate" else deployments[0].task,
            "context": min((one.context for one in kept.values() if one.context), default=None),
            "prices": {price: as_amount(amount) for price, amount in prices.items()},
            "fallbacks": [],
            "providers": [
                one.provider | ({"overflow_only": True} if one.order > first else {}) for one in kept.values()
            ],
        }

    def _add_aliases(self) -> None:
        for key in _ALIAS_KEYS:
            for alias, target in as_table(self._settings.get(key)).items():
                if as_table(target).get("hidden"):
                    self._notes.add(alias, "this alias was hidden, and /v1/models now lists it")
                model = self._model(_name_in(target))
                if not model:
                    self._notes.add(alias, "this alias was left out with its model")
                elif len(model["aliases"]) >= MOST_ALIASES:
                    self._notes.add(alias, f"this alias was left out, since its model has {MOST_ALIASES} already")
                elif usable := self._claim(str(alias)):
                    model["aliases"].append(usable)
                    self._models[str(alias)] = model

    def _add_fallbacks(self) -> None:
        general, too_long = (self._fallback_table(key) for key in _FALLBACK_KEYS)
        general.setdefault("*", list(map(_name_in, as_items(self._settings.get("default_fallbacks")))))
        for table in (general, too_long):  # A wildcard's models are made first, so that they get their fallbacks too.
            for name in (name for source, targets in table.items() for name in (source, *targets) if name != "*"):
                self._model(name)
        for name, model in self._models.items():
            is_alias = model and usable_name(name) != model["name"]
            for table in (general, too_long) if model else ():
                for target in table.get(name, [] if is_alias else table.get("*", [])):
                    self._add_fallback(name, target, is_default=name not in table)
            if model and name in too_long:
                self._notes.add(name, "its context_window_fallbacks now also answer when it is down or full")

    def _add_fallback(self, name: str, target: str, *, is_default: bool) -> None:
        model, other = self._models[name], self._models.get(target)
        if not (model and other):
            return self._notes.add(name, f"its fallback to {target} was left out with that model")
        if other is model or other["name"] in model["fallbacks"]:
            return None
        problem = fallback_problem(ModelConfig.model_validate(model), ModelConfig.model_validate(other))
        if not problem and len(model["fallbacks"]) < MOST_FALLBACKS:
            model["fallbacks"].append(other["name"])
        elif not (problem and is_default):
            self._notes.add(
                name, f"it cannot fall back to {target}, {problem or f'as it has {MOST_FALLBACKS} already'}"
            )
        return None

    def _fallback_table(self, key: str) -> dict[str, list[str]]:
        """Reads a list of tables from a model to its fallbacks. A bare name in the list is a fallback for all."""
        table: dict[str, list[str]] = {}
        for item in as_items(self._settings.get(key)):
            for source, targets in item.items() if isinstance(item, dict) else [("*", item)]:
                table.setdefault(str(source), []).extend(map(_name_in, as_items(targets)))
        return table

    def _note_the_rest(self) -> None:
        places = [(key, key) for key in self._config if not str(key).startswith("x-")]
        places += [(f"{name}.{key}", key) for name in _SECTIONS for key in as_table(self._config.get(name))]
        for place, key in places:
            if key not in _CARRIED:
                self._notes.add(place, f"not carried over{f'; {_ADVICE[key]}' if key in _ADVICE else ''}")


def _name_in(target: object) -> str:
    """An alias or a fallback is a model's name, or a table that has it."""
    name = as_table(target).get("model", target)
    return str(name).strip() if isinstance(name, str | int | float) else "an entry that names no model"
