"""Step 1: finds out who is calling, and whether they may send this request to this model.

A key is checked before the body is read, so that a stranger's body costs nothing. The API therefore calls
`authenticate` and `require_payer` first, and the run calls `authorise` once the body has named a model.
"""

import hashlib
import time
from collections.abc import Mapping, Sequence

from cluster.common.errors import Conflict, Forbidden, NotFound, ReplicaFailed, Unauthenticated
from cluster.protocol.callers import WRONG_KEY, Caller, outside_cluster, require_unexpired, sha256
from cluster.protocol.snapshot import Route, Snapshot
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.context import RunContext, RunOptions
from serve_app.pipeline.handler import Handler


def authorise(gateway: Gateway, caller: Caller, handler: Handler, options: RunOptions) -> RunContext:
    """Refuses a request that may not or cannot run. It holds nothing, so a refusal here needs no settling."""
    record, (user, tags) = options.record, handler.labels
    record.requested_model, record.user = handler.model, record.user or user
    record.tags = tuple(sorted({*record.tags, *tags})) if tags else record.tags
    record.tier = "batch" if options.batch_deadline else None
    route = gateway.router.route(handler.model, caller)
    if options.batch_deadline:
        route = route.for_batches()
    if options.replica and options.replica not in (known := [replica.id for replica in route.replicas]):
        message = f"{route.model} has no such replica. It has: {', '.join(known[:20]) or 'none now'}."
        raise NotFound("replica_not_found", message, param="x-slotbook-replica")
    if options.booking and options.booking not in (
        booking.id for booking in route.bookings if booking.active and booking.is_for(caller.tenant or "", caller.key)
    ):
        message = f"That is not a booking of {route.model} that is active now and that this key may use."
        raise Conflict("booking_not_active", message, param="x-slotbook-booking")
    if caller.keep_in_cluster:
        _require_bookings_inside(caller, route)
    if gateway.poison_list and gateway.poison_list.includes(poison_list_key(caller, handler), time.monotonic()):
        raise poisoned()
    return RunContext(gateway, caller, handler, options, route, handler.demand(route), gateway.clock())


def _require_bookings_inside(caller: Caller, route: Route) -> None:
    """A request would wait in vain for a seat that was booked outside before its tenant was kept in the cluster."""
    for booking in (booking for replica in route.replicas if replica.is_outside for booking in replica.bookings):
        if booking.active and booking.is_for(caller.tenant or "", caller.key):
            raise outside_cluster(f"Cancel the booking {booking.id}. It is on an outside provider")


def poison_list_key(caller: Caller, handler: Handler) -> bytes:
    """Returns a digest of the tenant and its request that is the same at every gateway, unlike Python's own hash."""
    return hashlib.blake2s(f"{caller.tenant}\n".encode() + handler.identity).digest()


def poisoned() -> ReplicaFailed:
    return ReplicaFailed(
        "request_suspected",
        "Engines crashed each time that this request ran, so it is refused for ten minutes. Tell the operator.",
        headers={"x-should-retry": "false"},
    )


def keys_in(headers: Mapping[bytes, bytes]) -> list[str]:
    """Returns what a request offers as its key. Any scheme but Bearer is meant for a proxy in front of Slotbook."""
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    offered = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return [key.decode("latin-1") for key in map(bytes.strip, offered) if key]


def authenticate(
    gateway: Gateway, keys: Sequence[str], sign_in_secret: str | None, *, even_cut_off: bool = False
) -> Caller:
    """Returns the caller that a console sign-in acts as, or else the one with the first of `keys` that is known.

    A client that sends two keys often has a placeholder for one. With `even_cut_off`, a key is looked up in the last
    snapshot even if the gateway has lost the ledger.
    """
    if sign_in_secret:
        return _signed_in_caller(gateway, sign_in_secret)
    if not keys:
        raise Unauthenticated("missing_api_key", "Send your key as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
    snapshot = gateway.last_snapshot if even_cut_off else gateway.snapshot
    for key in keys[:-1]:
        if sha256(key) in snapshot.callers:
            return caller_with(gateway, snapshot, key)
    return caller_with(gateway, snapshot, keys[-1])


def caller_with(gateway: Gateway, snapshot: Snapshot, key: str) -> Caller:
    """Returns the caller whose key this is, and refuses a key that is unknown or has expired."""
    if not (caller := snapshot.callers.get(sha256(key))):
        gateway.require_contact()
        raise Unauthenticated(*WRONG_KEY)
    if caller.expires_at:
        require_unexpired(caller.expires_at, gateway.clock())
    return caller


def require_payer(caller: Caller, options: RunOptions) -> None:
    """Requires a tenant, who can be billed. The exception is the operator, who may try one replica at nobody's cost."""
    if options.replica is None:
        require_tenant(caller)
    elif caller.tenant is not None:
        raise Forbidden("operator_key_required", "Only the operator may choose a replica with x-slotbook-replica.")


def require_tenant(caller: Caller) -> str:
    if caller.tenant is None:
        raise Forbidden(
            "tenant_key_required",
            "Only a tenant's key can use models, since otherwise nobody would be billed. Make a tenant's key with "
            "`slotbook key create TENANT`.",
        )
    return caller.tenant


def _signed_in_caller(gateway: Gateway, secret: str) -> Caller:
    sign_in, now = gateway.snapshot.sign_ins.get(sha256(secret)), gateway.clock()
    if not sign_in:
        gateway.require_contact()
    if not sign_in or sign_in.expires_at <= now:
        raise Unauthenticated("signed_out", "This sign-in has ended. Sign in again.")
    require_unexpired(sign_in.caller.expires_at, now)
    return sign_in.caller
