"""What gateways and owners have to tell: usage, measurements, and the devices themselves."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from cluster.config.models import ModelConfig
from cluster.ledger import records, salvage
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState
from cluster.protocol.engine_reuse import changed_settings
from cluster.protocol.heartbeat import VerificationRecord
from cluster.protocol.models import cache_key
from cluster.protocol.reconcile import ActualState
from cluster.protocol.records import EngineLoaded, UsageRecord, UsageShipped
from cluster.protocol.verification import engine_keys

_FADING = 0.9
"""A slow load, as from a cold disk, counts a little less with each quick one after it."""


def ship(books: LedgerState, batch: UsageShipped) -> Iterator[Event]:
    """Only the runs that no earlier batch carried."""
    booked = max(books.shipped.get(batch.journal, 0), batch.first)
    if runs := batch.runs[booked - batch.first :]:
        # A journal may be newer than a restored or repaired ledger, and name a tenant that it lacks.
        yield from salvage.prerequisites(books, batch.model_copy(update={"runs": runs}))
        yield UsageShipped(journal=batch.journal, first=booked, runs=tuple(_within_balances(books, runs)))


def _within_balances(books: LedgerState, runs: Iterable[UsageRecord]) -> Iterator[UsageRecord]:
    """A gateway that was cut off spent from a lease that others may have been given since. The excess is forgiven."""
    spent: Counter[str] = Counter()
    for run in runs:
        if books.tenants[run.tenant].prepaid:
            if run.nanos > (left := max(0, books.amount(run.tenant, "available") - spent[run.tenant])):
                run = run.model_copy(update={"nanos": left})
            spent[run.tenant] += run.nanos
        yield run


def record_findings(books: LedgerState, verification_records: Iterable[VerificationRecord]) -> Iterator[Event]:
    """The first for each key stands."""
    return (f for f in verification_records if f.key not in books.fingerprints and f.key not in books.profiles)


def record_devices(books: LedgerState, observed: ActualState) -> Iterator[Event]:
    for device in (status.device for status in observed.devices):
        seen = books.devices[device.id].value if device.id in books.devices else None
        if not seen or (seen.node, seen.device_type, seen.bookable) != (device.node, device.type, device.bookable):
            yield records.DeviceSeen(
                device=device.id, node=device.node, device_type=device.type, bookable=device.bookable
            )


def record_loads(books: LedgerState, models: Mapping[str, ModelConfig], observed: ActualState) -> Iterator[Event]:
    keys = {name: cache_key(model) for name, model in models.items()}
    for engine in observed.engines:
        spec, name = engine.spec, engine.spec.model.name
        earlier = books.loads[spec.id].value if spec.id in books.loads else None
        if engine.start_s is None or engine.state != "ready" or name not in models:
            continue
        if earlier and (earlier.generation, earlier.settings) == (engine.generation, keys[name]):
            continue
        if not changed_settings(models[name], spec):
            remembered_s = earlier.slowest_s * _FADING if earlier and earlier.settings == keys[name] else 0
            yield EngineLoaded(
                replica=spec.id,
                generation=engine.generation,
                settings=keys[name],
                device_type=spec.devices[0].type,
                slowest_s=round(max(engine.start_s, remembered_s), 3),
                profile_key=engine_keys(engine)[1],
                most_streams=min(spec.model.slots, spec.footprint.kv_tokens // spec.context),
            )
