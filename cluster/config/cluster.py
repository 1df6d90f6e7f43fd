"""Defines the `ledger`, `cache` and `cluster` sections of the configuration: where Slotbook keeps data and runs."""

import re
from datetime import timedelta
from typing import Annotated, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    field_validator,
    model_validator,
)

from cluster.common.units import MIB, Duration
from cluster.config.section import Count, Section, as_text, is_http_url

_Label = Annotated[str, BeforeValidator(as_text), Field(pattern=r"^[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?$")]
"""This is the value of a Ray node label."""


class LedgerConfig(Section):
    """Says where the ledger's log is stored."""

    url: str | None = None
    """This names a bucket. Without it, the log is in the state directory."""
    endpoint: str | None = None
    region: str | None = None
    instance_credentials: bool = False

    @field_validator("url")
    @classmethod
    def _bucket_url(cls, url: str) -> str:
        if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]+(/[\w.=-]+)*/?", url, re.ASCII) or "/." in url:
            raise ValueError(f"{url!r} is not a bucket's URL. Write one such as s3://my-bucket/slotbook")
        return url.rstrip("/")

    @field_validator("endpoint")
    @classmethod
    def _endpoint_url(cls, url: str) -> str:
        if not is_http_url(url):
            raise ValueError("should be a URL with no key in it, such as https://s3.example.org")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _names_its_bucket(self) -> Self:
        if self.url is None and (self.endpoint or self.region or self.instance_credentials):
            raise ValueError("needs a url, such as s3://my-bucket/slotbook")
        return self


class CacheConfig(Section):
    """Limits the disk space that downloaded models may take."""

    quota: ByteSize | None = None
    min_free: ByteSize = ByteSize(256 * MIB)


class AutoscaleConfig(Section):
    """Says when to ask Ray's autoscaler for GPUs, and when to give idle nodes back."""

    min_gpus: Count = Field(default=1, ge=0, le=1_000_000)
    ahead: Duration = timedelta(minutes=30)
    queued_for: Duration = timedelta(seconds=30)
    idle_for: Duration = timedelta(minutes=15)


class ClusterConfig(Section):
    """Says which part of an existing Ray cluster to use. Only `slotbook deploy` reads it."""

    host: str = "0.0.0.0"
    port: Count = Field(default=8000, ge=1, le=65535)
    peer_port: Count = Field(default=8470, ge=1024, le=65000)
    state_dir: str | None = None
    node_labels: dict[str, _Label] = Field(default={})
    gpus_per_node: Count | None = Field(default=None, ge=0, le=1024)
    max_gpus: Count | None = Field(default=None, ge=0, le=1_000_000)
    book_cpus: bool | None = None
    simulate: bool = False
    autoscale: AutoscaleConfig | None = None
