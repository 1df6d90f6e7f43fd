"""Tells gateways how to check and count an untrusted host's replicas, using nothing that such a host has supplied."""

from collections.abc import Sequence
from dataclasses import replace

from cluster.control.models.records import ENGINE_LOADS, FINGERPRINTS
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.engines import EngineSpec
from cluster.protocol.models import cache_key
from cluster.protocol.snapshot import Replica
from cluster.protocol.verification import WITHOUT_TEMPLATE, VerificationSpec

_OTHER_HARDWARE = 1.5
"""The fingerprint was taken on another device, and perhaps by another engine, so this many tolerances are allowed."""


def against_trusted(verification: VerificationSpec, spec: EngineSpec, state: LedgerState) -> VerificationSpec:
    """Gives the check the fingerprint of the trusted engine that last loaded with the same settings, if any has."""
    settings = cache_key(spec.model)
    loads = (load for load in state[ENGINE_LOADS].values() if load.value.settings == settings)
    recorded = ((load.at, key) for load in loads if (key := load.value.fingerprint_key) and key in state[FINGERPRINTS])
    _, key = max(recorded, default=(None, ""))
    return replace(
        verification,
        fingerprint=state[FINGERPRINTS][key].steps if key else None,
        skips_template=key.endswith(WITHOUT_TEMPLATE),
        tolerance=_OTHER_HARDWARE * verification.tolerance,
        files_intact=None,
    )


def with_references(replica: Replica, spec: EngineSpec, trusted: Sequence[EngineSpec], actual: ActualState) -> Replica:
    """Gives the replica the cluster's own tokenizer, and names the `trusted` engines that can judge its answers."""
    alike = (one for one in trusted if one.model.engine_settings == spec.model.engine_settings)
    references = frozenset(one.id for one in alike if spec.is_stand_in or not one.is_stand_in)
    sharing = None if spec.engine == "simulated" else actual.sharing(spec.model)
    return replace(
        replica,
        verification=replica.verification and replace(replica.verification, references=references),
        tokenizer=sharing.tokenizer if sharing else None,
        tokenizer_node=min(actual.nodes, default=None),
    )
