"""How a run ended, for the metrics and the log."""

import logging
from collections.abc import Mapping

from cluster.common.errors import Busy, Refusal
from cluster.protocol import records
from serve_app.common.errors import status_of
from serve_app.metrics.request_metrics import Ending

logger = logging.getLogger(__name__)


def ending_of(outcome: records.Outcome, error: Exception | None) -> Ending:
    """Only what went wrong on Slotbook's side counts as failed."""
    if outcome != "failed" or not isinstance(error, Refusal) or status_of(error) >= 500:
        return outcome
    return "busy" if isinstance(error, Busy) else "refused"


def log_failure(error: Exception | None, fields: Mapping[str, str | None]) -> None:
    """Never the error's message, in which an engine may quote the prompt."""
    code, unexpected = (error.code, None) if isinstance(error, Refusal) else ("internal_error", error)
    level = logging.ERROR if unexpected else logging.WARNING
    logger.log(level, "A run failed", exc_info=unexpected, extra={"fields": {**fields, "code": code}})
