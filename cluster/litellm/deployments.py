"""Turns one entry of LiteLLM's `model_list`, which it calls a deployment, into one of a model's providers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from pydantic import ValidationError

from cluster.config.models import ProviderConfig, Task
from cluster.litellm.files import Notes, Table, as_amount, as_items, as_number, as_table
from cluster.litellm.providers import PROVIDERS, Provider

MADE_UP_VARIABLE = "IMPORTED_KEY_"
"""A key that the file has in clear is to be put in a variable whose name begins so."""
_SLOTS = 64
"""LiteLLM sends a server any number of requests at once, so Slotbook's default of 4 would throttle it."""
_PRICES = {
    "input_mtok": "input_cost_per_token",
    "cached_input_mtok": "cache_read_input_token_cost",
    "output_mtok": "output_cost_per_token",
}
_TASKS: dict[str, Task] = {
    **dict.fromkeys(("chat", "completion", "responses"), "generate"),
    "embedding": "embed",
    "rerank": "rerank",
}
_MODES_BY_NAME = {
    "rerank": r"rerank",
    "embedding": r"embed|minilm|\b(bge|e5|gte)\b",
    "audio": r"whisper|transcribe|\btts\b|realtime",
    "image_generation": r"dall-e|gpt-image|imagen|\bflux\b",
    "moderation": r"moderation",
}
_PREFIXES_BY_NAME = {"anthropic": r"claude", "openai": r"gpt-|chatgpt|o\d|text-|whisper|tts-|dall-e|ft:|omni-"}
_CARRIED_PARAMS = {
    *("model", "custom_llm_provider", "api_base", "base_url", "api_key", "api_version", "litellm_credential_name"),
    *("max_parallel_requests", "order", "max_input_tokens", "base_model", *_PRICES.values()),
}
_CARRIED_INFO = {"mode", "max_input_tokens", "base_model", "id", "access_groups", *_PRICES.values()}
_VARIABLE = re.compile(r"^os\.environ/(\w+)$|\$\{(\w+)(?::?-([^}]*))?\}", re.ASCII)
"""LiteLLM reads the first form. Many files have the second, and are filled in before LiteLLM starts."""
_NO_KEY = re.compile(
    r"(sk-)?(none|empty|dummy|fake|unused|placeholder|anything|local|ollama|lm.?studio|n/?a|x+"
    r"|no.?key(.required)?|not.?(needed|required|used))(.?(api.?)?key)?",
    re.IGNORECASE,
)


@dataclass
class Deployment:
    provider: Table
    """The keys of the provider, as they are to be written."""
    task: Task
    context: int | None
    prices: dict[str, Decimal]
    order: Decimal


class DeploymentReader:
    def __init__(self, config: Table, price_list: Table, environment: Mapping[str, str], notes: Notes) -> None:
        self._price_list, self._notes = price_list, notes
        self._environment = {**environment, **as_table(config.get("environment_variables"))}
        credentials = map(as_table, as_items(config.get("credential_list")))
        self._credentials = {str(one.get("credential_name")): one.get("credential_values") for one in credentials}
        self._most_parallel = as_table(config.get("router_settings")).get("default_max_parallel_requests")
        self._variables: dict[str, str] = {}
        """Maps each key that the file has in clear to the variable that is to hold it."""

    def read(self, name: str, entry: Table, wildcard: str = "*") -> Deployment:
        """Raises ValueError with the reason if it cannot be served. `wildcard` is what the name's `*` stands for."""
        params, given_info = self._params(entry), as_table(entry.get("model_info"))
        prefix, served_name = self._split(params, wildcard)
        provider, url = self._address(prefix, params)
        listed = (params.get("base_model"), given_info.get("base_model"), f"{prefix}/{served_name}", served_name)
        known: object = (
            next(filter(None, (self._price_list.get(str(one)) for one in listed)), {}) if provider.is_hosted else {}
        )
        info = as_table(known) | given_info | params
        task, prices = self._task(name, served_name, info), self._prices(info)
        keys: Table = {"url": url, "served_name": served_name, "slots": self._slots(params)}
        if prefix == "azure":
            keys["api_version"] = self._text(
                params.get("api_version") or self._environment.get("AZURE_API_VERSION", "v1")
            )
        if provider.dialect != "openai":
            keys["dialect"] = provider.dialect
        if provider.is_hosted and prices:
            keys["cost"] = {price: as_amount(amount) for price, amount in prices.items()}
        _require_valid(keys, params.get("api_key"))
        context, order = self._number(info, "max_input_tokens"), self._number(params, "order")
        if variable := self._key_variable(name, prefix, provider, params.get("api_key")):
            keys["api_key_env"] = variable
        self._note_the_rest(name, provider, params, given_info)
        context_tokens = int(context) if context and 16 <= context <= 1 << 24 else None
        return Deployment(keys, task, context_tokens, prices, Decimal("inf") if order is None else order)

    def _params(self, entry: Table) -> Table:
        params = as_table(entry.get("litellm_params"))
        if not (credential := params.get("litellm_credential_name")):
            return params
        if str(credential) not in self._credentials:
            raise ValueError("its credential is in LiteLLM's database. Add that to credential_list, and import again")
        return as_table(self._credentials[str(credential)]) | params

    def _split(self, params: Table, wildcard: str) -> tuple[str, str]:
        """Returns LiteLLM's name for the provider, and the provider's for the model."""
        if not (model := self._text(params.get("model", "")).replace("*", wildcard)):
            raise ValueError("its litellm_params have no model")
        first, _, rest = model.partition("/")
        guessed = next((prefix for prefix, start in _PREFIXES_BY_NAME.items() if re.match(start, model)), None)
        prefix = str(params.get("custom_llm_provider") or (first if rest else guessed or "openai_like"))
        if prefix not in PROVIDERS:
            named = prefix if re.fullmatch(r"[a-z_-]{1,32}", prefix) else "its provider"
            raise ValueError(f"Slotbook does not speak the API of {named}. Add it by hand if it also serves OpenAI's")
        return prefix, re.sub(r"^(responses|o_series|gpt5_series)/", "", rest if first == prefix and rest else model)

    def _address(self, prefix: str, params: Table) -> tuple[Provider, str]:
        provider, variable = PROVIDERS[prefix], f"{prefix.removesuffix('_chat').upper()}_API_BASE"
        given = params.get("api_base") or params.get("base_url") or self._environment.get(variable)
        given = given or (prefix == "openai" and self._environment.get("OPENAI_BASE_URL"))
        if not (url := self._text(given or provider.url or "").rstrip("/")):
            raise ValueError(f"it has no api_base. Add one or export {variable}, and import again")
        if provider.url and f"{provider.url}/".startswith(f"{url}/"):
            return provider, provider.url
        if provider.has_own_api:
            raise ValueError(f"its api_base speaks the API of {prefix}, and Slotbook needs OpenAI's")
        if prefix == "openai":  # This prefix stands for any server with OpenAI's API.
            return provider._replace(is_hosted=any(one.is_hosted and one.url == url for one in PROVIDERS.values())), url
        return provider, url

    def _task(self, name: str, served_name: str, info: Table) -> Task:
        names = f"{name} {served_name}".lower()
        guessed = next((mode for mode, pattern in _MODES_BY_NAME.items() if re.search(pattern, names)), "chat")
        if not (task := _TASKS.get(self._text(info.get("mode", guessed)).lower())):
            raise ValueError("Slotbook serves only text generation, embeddings and reranking")
        if task != "generate" and "mode" not in info:
            self._notes.add(name, f"it was given task: {task} for its name. Check that")
        return task

    def _prices(self, info: Table) -> dict[str, Decimal]:
        prices = {
            ours: cost * 10**6 for ours, theirs in _PRICES.items() if (cost := self._number(info, theirs)) is not None
        }
        if max(prices.values(), default=0) >= 10**9:
            raise ValueError("its prices are too high. Each should be that of one token")
        if prices.get("cached_input_mtok", 0) > prices.get("input_mtok", 0):
            del prices["cached_input_mtok"]
        return prices

    def _slots(self, params: Table) -> int:
        """Without a limit of its own, LiteLLM sends no more requests at once than it may in a minute."""
        limit = self._number({"max_parallel_requests": self._most_parallel} | params, "max_parallel_requests")
        slots = int(limit) if limit else min(int(self._number(params, "rpm") or _SLOTS), _SLOTS)
        return max(1, min(slots, 4096))

    def _key_variable(self, name: str, prefix: str, provider: Provider, given: object) -> str | None:
        if not (key := str(given or "").strip()):
            usual = provider.key_variable or f"{prefix.upper()}_API_KEY"
            return usual if provider.is_hosted or usual in self._environment else None
        if found := _VARIABLE.fullmatch(key):
            return found[1] or found[2]
        if not provider.is_hosted and _NO_KEY.fullmatch(key):
            self._notes.add(name, "its api_key seems to be a placeholder, so none is sent")
            return None
        stem = re.sub(r"\W+", "_", name.upper(), flags=re.ASCII)
        return self._variables.setdefault(key, f"{MADE_UP_VARIABLE}{len(self._variables) + 1}_{stem}")

    def _note_the_rest(self, name: str, provider: Provider, params: Table, info: Table) -> None:
        for key in params:
            if key not in _CARRIED_PARAMS:
                self._notes.add(name, f"litellm_params.{key} is not carried over")
        for key in info:
            if key not in _CARRIED_INFO and not str(key).startswith("supports_"):
                self._notes.add(name, f"model_info.{key} is not carried over")
        if provider.has_own_api:
            self._notes.add(name, "it now uses its provider's OpenAI-compatible endpoint, which has fewer features")

    def _number(self, table: Table, key: str) -> Decimal | None:
        return None if table.get(key) is None else as_number(self._text(table[key]), key)

    def _text(self, value: object) -> str:
        """Fills in the variables that a value names."""

        def look_up(found: re.Match[str]) -> str:
            if not (filled := self._environment.get(variable := found[1] or found[2]) or found[3]):
                raise ValueError(f"it needs the variable {variable}. Export that or add it to environment_variables")
            return str(filled)

        return "" if isinstance(value, list | dict) else _VARIABLE.sub(look_up, str(value).strip()).strip()


def _require_valid(keys: Table, api_key: object) -> None:
    """Pydantic's own message would quote the address, which may hold a key."""
    if len(key := str(api_key)) >= 16 and key in keys["url"]:
        raise ValueError("its api_base holds its key")
    try:
        ProviderConfig.model_validate(keys)
    except ValidationError as error:
        place = next(iter(error.errors()[0]["loc"]), "url")
        cure = "api_base should be an http URL with no password or query" if place == "url" else f"{place} is not valid"
        raise ValueError(f"its {cure}") from None
