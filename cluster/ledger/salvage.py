"""What can be read from a damaged record, and how later changes are made to stand without what is lost."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import suppress

from cluster.common.units import format_nanos
from cluster.ledger import records
from cluster.ledger.records import Change, Event
from cluster.ledger.state import LedgerState
from cluster.protocol.records import UsageShipped

_SHOWN = ("tenant", "key", "booking", "model", "node")


def whole_body(content: bytes, witnesses: Collection[bytes]) -> bytes | None:
    """The body of a file whose damage is all around it. One of the witnesses must hold its checksum."""
    body = content[content.find(b'{"number":') : content.rfind(b"}") + 1]
    checksum = hashlib.sha256(body).hexdigest().encode()
    return body if any(checksum in witness for witness in witnesses) else None


def usable_changes(content: bytes | None) -> list[Change]:
    """What is left of a file that was cut short is as it was written. In any other, a digit may have changed."""
    if not content or b"\n" in content.partition(b'"changes":[')[2] or content.rstrip(b"\0").endswith(b"]}]}"):
        return []
    return list(readable_changes(content))


def readable_changes(content: bytes) -> Iterator[Change]:
    """Those at the start of a damaged file that are complete."""
    text, decoder = content.partition(b'"changes":[')[2].decode(errors="replace"), json.JSONDecoder()
    with suppress(ValueError):
        while True:
            end = decoder.raw_decode(text)[1]
            yield Change.model_validate_json(text[:end])
            text = text[end + 1 :]


def prerequisites(books: LedgerState, event: Event) -> Iterator[Event]:
    """Makes again the tenants and limits that an event relies on, so that their loss takes no whole event with it."""
    named = [run.tenant for run in event.runs] if isinstance(event, UsageShipped) else []
    if not isinstance(event, records.TenantCreated) and (tenant := getattr(event, "tenant", None)):
        named.append(tenant)
    for name in sorted(set(named) - books.tenants.keys()):
        yield records.TenantCreated(tenant=name, prepaid=True)  # A prepaid tenant cannot run up a bill.
    needed = event.version - 1 if isinstance(event, records.CapacitySet) else getattr(event, "capacity_version", None)
    for version in range(len(books.capacities) + 1, (needed or 0) + 1):
        limits = books.capacities[version - 1].value.limits if version > 1 else {}
        yield records.CapacitySet(version=version, limits=limits, in_file="")


def apply(books: LedgerState, change: Change, event: Event) -> bool:
    """Applies one event of a change, unless it is of a key or a booking that was lost."""
    if (maker := getattr(event, "maker", None)) and maker not in books.keys:
        return False
    with suppress(LookupError), books.trial(keep=True):
        books.apply(change.model_copy(update={"events": (event,)}))
        return True
    return False


def describe(event: Event) -> str:
    """It names the fields that it shows, so that no hash or model setting is printed."""
    if isinstance(event, UsageShipped):
        return f"the usage of {len(event.runs)} requests"
    fields = [f"{name} {value}" for name in _SHOWN if (value := getattr(event, name, None))]
    if nanos := getattr(event, "nanos", None):
        fields.append(f"amount {format_nanos(nanos)}")
    if isinstance(event, records.TenantCreated):
        fields.append("prepaid" if event.prepaid else "metered")
    return event.type.replace("_", " ") + (f" ({', '.join(fields)})" if fields else "")
