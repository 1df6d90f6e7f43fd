"""The gateway that holds an untrusted host's slots decides for itself who gets them."""

import pytest

from cluster.common.errors import Moved
from cluster.config.schema import GatewayConfig
from cluster.protocol.callers import Caller
from cluster.protocol.hosts import HostTerms
from serve_app.peers import messages
from serve_app.peers.handler import PeerHandler
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.router import LocalSlotLease
from serve_app.scheduler.request import ScheduledRequest
from tests.support.pools import replica, route
from tests.support.waiting import eventually


def follow(dispatcher, *, opted_in, trusted=False):
    routes = {"m": route(replica(slots=1, host=HostTerms("lab", trusted)))}
    dispatcher.update(routes, GatewayConfig(), {"key": Caller("key", "acme", untrusted_hosts=opted_in)})
    return dispatcher


class AskingPeer:
    def __init__(self):
        self.heard = []

    def send(self, message, more=False):
        self.heard.append(message)

    def close_in(self, seconds):
        pass


@pytest.mark.parametrize("peer_says", [True, False, None], ids=["opted in", "not opted in", "0.4.0"])
@pytest.mark.parametrize("opted_in", [True, False])
async def test_a_peers_request_gets_slots_only_if_both_gateways_know_of_the_opt_in(peer_says, opted_in):
    opening = ScheduledRequest("acme", 1, 0, "key", pays_per_token=True, untrusted_hosts=peer_says).as_dict()
    if peer_says is None:
        del opening["untrusted_hosts"]
    dispatcher, peer = follow(Dispatcher("gateway", lambda: None), opted_in=opted_in), AskingPeer()
    asked = messages.AcquireSlots(model="m", waited_s=0, in_background=False, **opening)
    receive = PeerHandler(dispatcher, None, None).serve_lease(peer, asked)
    await eventually(lambda: peer.heard)
    receive(messages.ReleaseSlots(used=None, cached_tokens=None))
    assert any(message.type == "slots_granted" for message in peer.heard) == bool(peer_says and opted_in)


@pytest.mark.parametrize("withdrawn", ["trust", "opt-in"])
async def test_nothing_is_sent_once_consent_is_withdrawn_whether_a_request_has_slots_or_waits(withdrawn):
    opted_in = withdrawn == "opt-in"
    dispatcher = follow(Dispatcher("gateway", lambda: None), opted_in=opted_in, trusted=not opted_in)
    requests = [ScheduledRequest("acme", 1, 0, "key", pays_per_token=True, untrusted_hosts=opted_in) for _ in "12"]
    granted, waiting = leases = [LocalSlotLease(dispatcher, None, dispatcher.pool("m"), one) for one in requests]
    for lease in leases:
        await lease.enter(lambda refusal: None, lambda: None, in_background=False)
    assert granted.is_current and not waiting.request.is_decided
    follow(dispatcher, opted_in=False)
    assert not granted.is_current
    granted.release()
    assert waiting.request.replica is None and isinstance(waiting.request.refusal, Moved) == opted_in
