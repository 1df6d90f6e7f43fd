"""Whose key a request bears, or which key its sign-in acts as."""

from cluster.common.errors import Unauthenticated
from cluster.common.ids import sha256
from cluster.protocol.callers import WRONG_KEY, Caller, require_unexpired
from cluster.protocol.snapshot import Snapshot
from serve_app.api import cookies
from serve_app.gateway.gateway import Gateway


def authenticate(gateway: Gateway, method: str, headers: cookies.RawHeaders, *, even_cut_off: bool = False) -> Caller:
    if secret := cookies.sign_in_secret(headers):
        if method != "GET":
            cookies.require_same_origin(headers)
        return _signed_in(gateway, secret)
    key = _key_in(headers.get(b"authorization", b"").decode("latin-1"))
    return caller_with(gateway, gateway.last_snapshot if even_cut_off else gateway.snapshot, key)


def caller_with(gateway: Gateway, snapshot: Snapshot, key: str) -> Caller:
    if not (caller := snapshot.callers.get(sha256(key))):
        gateway.require_contact()
        raise Unauthenticated(*WRONG_KEY)
    require_unexpired(caller.expires_at, gateway.clock())
    return caller


def _key_in(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Unauthenticated("missing_api_key", "Send your key in the header `Authorization: Bearer KEY`.")
    return key.strip()


def _signed_in(gateway: Gateway, secret: str) -> Caller:
    sign_in, now = gateway.snapshot.sign_ins.get(sha256(secret)), gateway.clock()
    if not sign_in:
        gateway.require_contact()
    if not sign_in or sign_in.expires_at <= now:
        raise Unauthenticated("signed_out", "This sign-in has ended. Sign in again.")
    require_unexpired(sign_in.caller.expires_at, now)
    return sign_in.caller
