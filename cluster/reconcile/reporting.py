"""Tells the operator how reconciling goes, through a log line for each change."""

import logging

from cluster.protocol.reconcile import ActualState, TargetState
from cluster.protocol.verification import CheckResults

logger = logging.getLogger(__name__)


def log_changes(earlier: ActualState, actual: ActualState) -> None:
    """Logs the engines that have changed state, and each new cause or warning of a device."""
    known = {(engine.spec.id, engine.state) for engine in earlier.engines}
    for engine in actual.engines:
        if (engine.spec.id, engine.state) in known:
            continue
        if engine.state == "ready":
            logger.info("Engine %s is ready", engine.spec.id)
        elif engine.state in ("restarting", "failed"):
            logger.warning("%s", engine.failure if engine.state == "failed" else f"{engine.error} Restarting it.")
    logged = {(status.device.id, text) for status in earlier.devices for text in (status.cause, *status.warnings)}
    for status in actual.devices:
        for text in filter(None, (status.cause, *status.warnings)):
            if (status.device.id, text) not in logged:
                logger.warning("%s is %s. %s", status.device.id, status.state, text)


def log_faults(earlier: TargetState, target: TargetState) -> None:
    """Logs the ledger's new faults, and the replicas that have just failed a check."""
    for fault in set(target.faults) - set(earlier.faults):
        logger.warning("%s", fault)
    for replica, load in target.loads.items():
        checks, before = load.checks, earlier.loads[replica].checks if replica in earlier.loads else CheckResults()
        if checks.self_check == "differs" != before.self_check:
            logger.warning("%s answered its self-check differently from the first time.", replica)
        if checks.model_check == "failed" != before.model_check:
            logger.warning("%s failed its model check. %s", replica, checks.detail)
        if checks.rejected and not before.rejected:
            logger.warning("%s is out of service until it passes its model check.", replica)
