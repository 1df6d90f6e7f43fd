"""These routes reload the configuration file, and store the keys of providers."""

import asyncio
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, Field

from cluster.common.errors import Invalid
from cluster.control.plane.certificates import TlsView
from cluster.control.provider_keys import ProviderKeyPreview, ProviderKeyView
from cluster.control.reloads import ConfigView, ReloadPreview
from serve_app.api.control.dependencies import (
    STAFF_ONLY,
    AnyCaller,
    Body,
    Confirmation,
    Origin,
    Page,
    TheGateway,
    TheNodes,
    TheServices,
)
from serve_app.api.control.fleet import check_models
from serve_app.gateway.gateway import Gateway

router = APIRouter(tags=["configuration"], dependencies=STAFF_ONLY)


@router.get("/config")
async def get_config(gateway: TheGateway) -> ConfigView:
    return await gateway.ledger.reloader.view()


@router.get("/tls")
async def get_tls(gateway: TheGateway) -> TlsView:
    return await gateway.ledger.certificates.view()


@router.post("/config/reload/preview")
async def preview_reload(gateway: TheGateway, nodes: TheNodes, caller: AnyCaller) -> ReloadPreview:
    """Checks the file that Slotbook was started with, and lists what reloading it would change. It changes nothing."""
    shown, models = await gateway.ledger.reloader.preview(caller)
    await check_models(gateway.ledger.services, nodes, models)
    return shown


@router.post("/config/reload")
async def reload_config(
    gateway: TheGateway, nodes: TheNodes, origin: Origin, confirmation: Confirmation = None
) -> ReloadPreview:
    checked = await preview_reload(gateway, nodes, origin.caller)
    return await gateway.ledger.reloader.reload(origin, confirmation or checked.confirmation)


def _fit_for_a_header(key: str) -> str:
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise ValueError("give the key alone, with no spaces or line breaks in it")
    return key


_Key = Annotated[str, Field(min_length=1, max_length=8192), AfterValidator(_fit_for_a_header)]


class KeyToTry(Body):
    key: _Key | None = None


class NewProviderKey(Body):
    key: _Key


@router.get("/provider-keys")
async def list_provider_keys(services: TheServices) -> Page[ProviderKeyView]:
    return Page(data=await services.provider_keys.all())


@router.post("/provider-keys/{name}/preview")
async def preview_provider_key(gateway: TheGateway, caller: AnyCaller, name: str, body: KeyToTry) -> ProviderKeyPreview:
    """Says which models a key of this name would serve, and tries the key if one is given. It changes nothing."""
    if body.key:
        await _require_accepted(gateway, name, body.key)
    return await gateway.ledger.services.provider_keys.preview(caller, name)


@router.post("/provider-keys/{name}")
async def set_provider_key(
    gateway: TheGateway, origin: Origin, name: str, body: NewProviderKey, confirmation: Confirmation = None
) -> ProviderKeyView:
    await _require_accepted(gateway, name, body.key)
    return await gateway.ledger.services.provider_keys.set(origin, name, body.key, confirmation)


@router.delete("/provider-keys/{name}", status_code=204)
async def remove_provider_key(services: TheServices, origin: Origin, name: str) -> None:
    await services.provider_keys.remove(origin, name)


async def _require_accepted(gateway: Gateway, name: str, key: str) -> None:
    """Tries the key on the providers that would get it, since a mistyped one would take them all out of service."""
    replicas = (replica for route in gateway.snapshot.routes.values() for replica in route.replicas)
    providers = {replica.url: replace(replica, api_key=key) for replica in replicas if replica.api_key_env == name}
    for url, is_refused in zip(
        providers, await asyncio.gather(*map(gateway.upstreams.refuses_key, providers.values())), strict=True
    ):
        if is_refused:
            raise Invalid("key_refused", f"{url} does not accept this key, so it was not stored.", param="key")
