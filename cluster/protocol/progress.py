"""How slow work on model files reports itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class FetchProgress:
    step: Literal["downloading", "verifying", "converting"]
    file: str
    done_bytes: int
    total_bytes: int


OnProgress = Callable[[FetchProgress], None]
"""Called often. To cancel the work, raise from it."""


def ignore_progress(progress: FetchProgress) -> None:
    """For work that is too brief to show."""
