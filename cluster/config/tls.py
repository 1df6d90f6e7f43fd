"""Defines the section `tls`, which has the gateways serve HTTPS on a port of its own."""

from datetime import datetime
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from cluster.common.certificates import Certificate
from cluster.common.paths import expand_user
from cluster.config.section import Count, Section, as_list, as_text


def _beside_the_file(path: str, info: ValidationInfo) -> str:
    """Links are not followed, since tools that renew certificates point them at new files."""
    return str(((info.context or {}).get("folder") or Path.cwd()) / expand_user(path))


def _check_name(name: str) -> str:
    try:
        return str(ip_address(name))
    except ValueError:
        labels = name.removeprefix("*.").rstrip(".").split(".")
    if len(name) > 253 or not all(label.replace("-", "").isalnum() and len(label) < 64 for label in labels):
        raise ValueError(f"{name!r} is not a host name or an address. Write one such as gpus.example.org, with no port")
    return name.rstrip(".").lower().encode("idna").decode()


_File = Annotated[str, Field(min_length=1), AfterValidator(_beside_the_file)]
_Name = Annotated[str, BeforeValidator(as_text), AfterValidator(_check_name)]


class TlsConfig(Section):
    host: str = "0.0.0.0"
    port: Count = Field(default=8443, ge=1, le=65535)
    certificate: _File | None = None
    key: _File | None = None
    """Without it, the key is in the certificate's file."""
    names: Annotated[tuple[_Name, ...], BeforeValidator(as_list), Field(max_length=100)] = ()

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("has a key, and so needs its certificate")
        return self

    def read_certificate(self, now: datetime) -> Certificate | None:
        """Returns the operator's certificate as its files are now, or None if Slotbook is to make one."""
        if not self.certificate:
            return None
        return Certificate.read(Path(self.certificate), Path(self.key) if self.key else None, now)


def with_port(config: TlsConfig | None, port: int | None) -> TlsConfig | None:
    """Applies `--tls-port`, which turns TLS on whatever the file says."""
    return (config or TlsConfig()).model_copy(update={"port": port}) if port else config
