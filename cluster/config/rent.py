"""Defines the section `rent`, which says what machines Slotbook may rent, how, and within what caps."""

from datetime import timedelta
from typing import Annotated, Self

from pydantic import BeforeValidator, ByteSize, Field, field_validator, model_validator

from cluster.common.paths import expand_user
from cluster.common.units import GIB, Amount, Duration, format_duration
from cluster.config.section import Count, Section, ShortName, as_list, as_text, is_http_url

LONGEST_SPEND_WINDOW = timedelta(days=93)


def _not_a_line(command: object) -> object:
    if isinstance(command, str):
        raise ValueError("should be a list of arguments, such as [/etc/slotbook/machine.sh, start]")
    return command


_Text = Annotated[str, BeforeValidator(as_text), Field(min_length=1, pattern=r"^[^\x00]*$")]
_Arguments = Annotated[tuple[_Text, ...], BeforeValidator(_not_a_line)]


class FlavorConfig(Section):
    """One kind of machine that can be rented."""

    name: ShortName
    gpus: Count = Field(default=1, ge=1, le=64)
    gpu_type: _Text
    gpu_memory: ByteSize = Field(ge=GIB)
    hour_price: Amount = Field(gt=0)
    """An hour of the whole machine costs this much."""


class CommandsConfig(Section):
    """The operator's own launcher. Its commands are told everything in their environment."""

    start: _Arguments
    stop: _Arguments
    list: _Arguments

    @field_validator("*")
    @classmethod
    def _names_a_program(cls, command: tuple[str, ...]) -> tuple[str, ...]:
        if not command:
            raise ValueError("should name a program")
        return (str(expand_user(command[0])), *command[1:]) if command[0].startswith("~") else command


class JobsConfig(Section):
    """The launcher for Hugging Face Jobs."""

    image: _Text
    package: _Text | None = None
    """The job installs Slotbook from here, unless its image has it."""
    namespace: Annotated[str, BeforeValidator(as_text), Field(pattern=r"^[A-Za-z0-9][\w.-]*$")] | None = None
    token_env: str = "HF_JOBS_TOKEN"
    endpoint: str = "https://huggingface.co"
    secrets: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """The job gets these variables of the head, such as an HF_TOKEN that may read gated models."""
    join_args: _Arguments = ()

    @field_validator("package")
    @classmethod
    def _names_its_source(cls, package: str) -> str:
        if "://" not in package:
            raise ValueError(
                "should say where your wheel is, as in `slotbook[vllm] @ https://example.org/slotbook-{version}-py3-"
                "none-any.whl`. Slotbook is on no public index, so a bare name would install a stranger's package"
            )
        return package

    @field_validator("endpoint")
    @classmethod
    def _hub_url(cls, url: str) -> str:
        if not is_http_url(url):
            raise ValueError("should be a URL with no key in it, such as https://huggingface.co")
        return url.rstrip("/")


class RentConfig(Section):
    """Both caps must be written, since no default could know what an operator can afford."""

    max_machines: Count = Field(ge=0, le=100)
    max_spend: Amount
    spend_window: Duration = Field(default=timedelta(days=30), le=LONGEST_SPEND_WINDOW)
    flavors: tuple[FlavorConfig, ...] = Field(max_length=32)
    trusted: bool = False
    allow: Annotated[
        tuple[Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=128)], ...], BeforeValidator(as_list)
    ] = ()
    """A machine joins with these values of `--allow`."""
    timeout: Duration = timedelta(hours=4)
    join_within: Duration = Field(default=timedelta(minutes=15), ge=timedelta(seconds=5), le=timedelta(days=1))
    ahead: Duration = timedelta(minutes=30)
    queued_for: Duration = timedelta(seconds=30)
    idle_for: Duration = timedelta(minutes=15)
    huggingface: JobsConfig | None = None
    commands: CommandsConfig | None = None

    @property
    def account(self) -> tuple[str, ...]:
        """Says where the machines are listed. Those of another account would seem to have stopped."""
        if jobs := self.huggingface:
            return jobs.endpoint, jobs.namespace or jobs.token_env
        assert self.commands
        return self.commands.list

    def could_hold(self, booking: timedelta) -> bool:
        return self.join_within + booking < self.timeout

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.huggingface is None) == (self.commands is None):
            raise ValueError("needs one launcher: either huggingface or commands")
        if self.huggingface and self.huggingface.secrets and not self.trusted:
            raise ValueError("can give secrets only to machines that are trusted")
        if not self.flavors:
            raise ValueError("needs at least one of flavors")
        if len({flavor.name for flavor in self.flavors}) < len(self.flavors):
            raise ValueError("has two flavors of one name. Rename one")
        for key in ("timeout", "ahead"):
            if getattr(self, key) <= self.join_within:
                raise ValueError(f"needs its {key} to be longer than join_within, {format_duration(self.join_within)}")
        return self
