"""These routes take LiteLLM's own files, as the console sends them.

A file may name variables and other files. Neither is looked up here, since the server's are not LiteLLM's.
"""

import asyncio
from typing import Annotated

from fastapi import APIRouter
from pydantic import Base64Bytes, BaseModel, Field, ValidationError

from cluster.common.text import one_line
from cluster.control.common.confirmations import Preview
from cluster.control.imports import ImportedKey, ImportedTenant, ImportView
from cluster.litellm.config import ConvertedConfig, access_groups, convert_config
from cluster.litellm.files import Notes, Table, as_table, parse_json, parse_yaml, refusal
from cluster.litellm.keys import KeyConverter
from serve_app.api.control.dependencies import (
    IN_TURN,
    STAFF_ONLY,
    AnyCaller,
    Body,
    Confirmation,
    Label,
    Origin,
    TheServices,
)
from serve_app.api.control.imports import HashedKey, imported_tenant
from serve_app.api.control.tenants import NewTenant

UPLOAD_PATHS = ("/litellm/preview", "/litellm-keys", "/litellm-keys/preview")

router = APIRouter(tags=["tenants"], dependencies=[*STAFF_ONLY, IN_TURN])


class UploadedFile(Body):
    name: Annotated[Label, Field(max_length=255)]
    content: Base64Bytes


class LiteLlmConfig(Body):
    config: UploadedFile = Field(description="LiteLLM's config.yaml, or the answer of its /model/info")
    models: tuple[Label, ...] = Field(default=(), max_length=100, description="Names that only a wildcard matches")
    prices: UploadedFile | None = Field(default=None, description="LiteLLM's price list")


class LiteLlmLists(Body):
    lists: tuple[UploadedFile, ...] = Field(min_length=1, max_length=100, description="Of /team/list and /key/list")
    config: UploadedFile | None = Field(default=None, description="LiteLLM's config.yaml, for its access groups")


class ImportCounts(BaseModel):
    tenants: dict[str, int] = Field(description="How many had each outcome of POST /imports")
    keys: dict[str, int]
    notes: list[str] = Field(description="What was left out or changed")


class ImportCountsPreview(ImportCounts, Preview):
    pass


@router.post("/imports/litellm/preview")
async def convert_litellm(body: LiteLlmConfig) -> ConvertedConfig:
    """Turns LiteLLM's configuration into Slotbook's. It changes nothing."""

    def convert() -> ConvertedConfig:
        prices = as_table(body.prices and parse_json(body.prices.name, body.prices.content))
        theirs = parse_yaml(body.config.name, body.config.content)
        return convert_config(body.config.name, theirs, prices, body.models, environment={})

    return await asyncio.to_thread(convert)


@router.post("/imports/litellm-keys/preview")
async def preview_litellm_keys(services: TheServices, caller: AnyCaller, body: LiteLlmLists) -> ImportCountsPreview:
    lists = await asyncio.to_thread(_ConvertedLists, body)
    shown = await services.imports.preview(caller, lists.tenants, lists.keys)
    return ImportCountsPreview(**vars(lists.summary(shown)), confirmation=shown.confirmation)


@router.post("/imports/litellm-keys")
async def import_litellm_keys(
    services: TheServices, origin: Origin, body: LiteLlmLists, confirmation: Confirmation = None
) -> ImportCounts:
    """Adds the teams and keys that are missing, in one change."""
    lists = await asyncio.to_thread(_ConvertedLists, body)
    return lists.summary(await services.imports.apply(origin, lists.tenants, lists.keys, confirmation))


class _ConvertedLists:
    def __init__(self, body: LiteLlmLists) -> None:
        self._notes = Notes()
        groups = access_groups(parse_yaml(body.config.name, body.config.content) if body.config else {})
        self._converter = converter = KeyConverter(groups, self._notes)
        for file in body.lists:
            converter.read(file.name, parse_json(file.name, file.content))
        converter.convert()
        self.tenants: list[ImportedTenant] = []
        self.keys: list[ImportedKey] = []
        item: Table = {}
        try:
            for item in converter.tenants.values():
                self.tenants.append(imported_tenant(NewTenant.model_validate(item)))
            for item in converter.keys:
                self.keys.append(HashedKey.model_validate(item).item())
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise refusal(f"Nothing was imported. Mend {one_line(item['name'])}: its {field} is not valid.") from None

    def summary(self, outcomes: ImportView) -> ImportCounts:
        tenants = self._converter.count(self._converter.tenants.values(), outcomes.tenants)
        keys = self._converter.count(self._converter.keys, outcomes.keys)
        return ImportCounts(tenants=tenants, keys=keys, notes=list(self._notes))
