"""The command `doctor`, which checks without starting Ray that `up` would work on this machine."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from cluster.cli.fetching import install_and_fetch
from cluster.cli.local_server import local_servers
from cluster.cli.output import say, show_json
from cluster.common.errors import SlotbookError, explain
from cluster.common.paths import Paths
from cluster.common.units import GIB, format_size
from cluster.config.file import load_config
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.config.secrets import read_secret, require_oidc_secret, require_provider_keys
from cluster.control.provider_keys import PROVIDER_KEYS
from cluster.control.registry import SCHEMA
from cluster.deploy import preflight, state_dir
from cluster.devices.node import find_devices, read_devices
from cluster.engines.adapter import Need, adapter_for
from cluster.ledger import journal_file, location
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import open_store, require_safe_store
from cluster.models import hub
from cluster.models.prepare import check_fit, is_intact_for
from cluster.models.store import ModelStore
from cluster.protocol.engines import DeviceStatus
from cluster.runtime.local_device import LocalDevice

CheckResult = tuple[Literal["ok", "note", "failed"], str]
"""A check's verdict and the detail to show. A check may also fail by raising a SlotbookError or an OSError."""


def run(
    config_file: Path | None, state: Path | None, host: str, port: int, simulate: int, *, fix: bool, as_json: bool
) -> None:
    """Runs and prints every check, and fails at the end if any of them failed."""
    config, paths = load_config(config_file), Paths.find(state)
    findings = []

    def check(name: str, function: Callable[..., CheckResult], *arguments: object) -> None:
        try:
            verdict, detail = function(*arguments)
        except (SlotbookError, OSError) as error:
            verdict, detail = "failed", explain(error)
        findings.append({"check": name, "verdict": verdict, "detail": detail})
        if not as_json:
            say(f"{verdict:<7}{name}: {detail}")

    statuses = read_devices(find_devices(state_dir.node_name(paths), simulate), paths)
    is_serving = any(server.state == str(paths.state) and not server.read_only for server in local_servers())
    for status in statuses:
        check(f"device {status.device.id}", _check_device, status, paths)
    check("state directory", _check_disk, paths.state)
    check("cache", _check_disk, paths.cache)
    check("temporary files", _check_disk, paths.run.parent)
    check("ledger", _check_ledger, config, paths)
    check("usage journals", _check_journals, paths)
    check(f"port {port}", _check_port, host, port, is_serving)
    check("hub token", _check_hub_token)
    if any(provider.api_key_env for model in config.models for provider in model.providers):
        check("provider keys", _check_provider_keys, config, paths)
    if config.oidc:
        check("sign-in secret", _check_secrets, require_oidc_secret, [config.oidc], "set, or none is needed")
    if config.webhooks:
        check("webhook secrets", _check_secrets, read_secret, config.webhooks)
    if is_serving:  # The memory that is in use belongs to the running server's engines, so it counts as free.
        statuses = [DeviceStatus(status.device, status.state) for status in statuses]
    # The models share one store, so that no model's fetch evicts another's files.
    store = ModelStore(paths.models, config.cache)
    told: list[Need] = []
    for model in config.models:
        if model.runs_engines:
            needs: list[Need] = []
            check(f"model {model.name}", _check_model, model, store, statuses, paths, fix, needs)
            for need in (need for need in needs if need not in told):
                check(f"engine of {model.name}", _check_need, need)
            told += needs

    if as_json:
        show_json({"data": findings})
    if failed := [finding["check"] for finding in findings if finding["verdict"] == "failed"]:
        raise SlotbookError(f"These checks failed: {', '.join(dict.fromkeys(failed))}.")


def _check_device(status: DeviceStatus, paths: Paths) -> CheckResult:
    device = status.device
    if status.cause:
        return "failed", status.cause
    if quarantine := LocalDevice(device, paths).quarantine:
        return "failed", f"quarantined. {quarantine.cause}"
    free = format_size(device.memory_bytes - status.foreign_bytes)
    return "ok", f"{device.type}, {free} free of {format_size(device.memory_bytes)}"


def _check_disk(folder: Path) -> CheckResult:
    free = preflight.require_free_disk(folder)
    return "ok" if free >= GIB else "note", f"{folder}, {format_size(free)} free"


def _check_ledger(config: Config, paths: Paths) -> CheckResult:
    store = open_store(config.ledger, paths.ledger)
    location.require_no_loss(paths, config.ledger)
    if config.ledger.url:
        require_safe_store(store)
    reader = Reader(store, Projection(SCHEMA, paths.projection, read_only=True), load="state")
    reader.check_skipped()
    return "ok", f"{reader.log.position.number} records in {store}"


def _check_journals(paths: Paths) -> CheckResult:
    damage = list(journal_file.damage_in(paths))
    return ("failed", " ".join(damage)) if damage else ("ok", "none is damaged")


def _check_port(host: str, port: int, is_serving: bool) -> CheckResult:
    if is_serving:
        return "ok", "not checked, since this state directory is being served"
    preflight.require_free_port(preflight.listening_address(host), port)
    return "ok", f"free on {host}"


def _check_hub_token() -> CheckResult:
    try:
        owner = hub.token_owner()
    except SlotbookError as error:
        return "note", str(error)  # Public models, and those already fetched, still work.
    return "ok", f"accepted, for {owner}" if owner else "none; only gated and private models need HF_TOKEN"


def _check_provider_keys(config: Config, paths: Paths) -> CheckResult:
    reader = Reader(
        open_store(config.ledger, paths.ledger), Projection(SCHEMA, paths.projection, read_only=True), load="state"
    )
    require_provider_keys(config.models, reader.state[PROVIDER_KEYS])
    return "ok", "all set"


def _check_secrets(
    require: Callable[[Any], object], sections: Iterable[object], detail: str = "all set"
) -> CheckResult:
    """Checks that the secrets which these sections of the configuration name are in the environment."""
    for section in sections:
        require(section)
    return "ok", detail


def _check_need(need: Need) -> CheckResult:
    return "failed" if need.is_fatal else "note", need.message


def _check_model(
    model: ModelConfig, store: ModelStore, statuses: list[DeviceStatus], paths: Paths, fix: bool, needs: list[Need]
) -> CheckResult:
    """Checks that a model fits a device, and says whether its engine and files are there. `fix` fetches them.

    What the engine lacks is added to `needs`.
    """
    fitting = check_fit(model, store, statuses)
    if isinstance(fitting, str):
        return "failed", fitting
    if fix:
        install_and_fetch(model, fitting, store, paths)
    adapter = adapter_for(fitting.engine)
    program = adapter.find(paths, fitting.device)
    if program is None and not adapter.installs_itself:
        adapter.install(paths, fitting.device)  # This raises an error that says how to install the engine.
    needs += adapter.unmet_needs(program, model, fitting.device) if program else ()
    fetched = is_intact_for(store, model, fitting.device, fitting.metadata)
    fits = f"needs about {format_size(fitting.need_bytes)} on {fitting.device.id}"
    if program and fetched:
        return "ok", f"{program.build}, files ready, {fits}"
    missing = "its files" if program else "its engine" if fetched else "its engine and its files"
    return "note", f"{fits}; `slotbook up` or `slotbook doctor --fix` will fetch {missing}"
