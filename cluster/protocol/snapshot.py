"""Defines the snapshot, whose changes every gateway long-polls from the ledger.

A snapshot holds all that a gateway needs in order to serve a request without calling an actor: the callers, and for
each model a `Route` with its replicas, prices and bookings. `heartbeat` defines what the gateways send back.
"""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from cluster.common.units import to_nanos
from cluster.config.engines import Dialect
from cluster.config.models import ModelPrices, MtokPrices, Task
from cluster.config.schema import GatewayConfig, OidcConfig
from cluster.protocol.batches import PublishedBatch
from cluster.protocol.booking import Seat
from cluster.protocol.callers import Caller, Keyring, SignIn
from cluster.protocol.changes import ChangePage, Tables
from cluster.protocol.engines import EngineState
from cluster.protocol.hosts import HostTerms
from cluster.protocol.verification import Profile, VerificationSpec

ANY_WEIGHTS = "any"
"""Stands for a provider's weights, which are taken to be those of the model that it is attached to."""

READ_ONLY = ("read_only", "This Slotbook was started with --read-only, so it serves reports and nothing else.")
"""The code and the message with which a read-only Slotbook refuses everything but reports."""


@dataclass(frozen=True)
class TokenPrices:
    """The spot prices of a model, in nanos for a million tokens."""

    input_mtok_nanos: int = 0
    output_mtok_nanos: int = 0
    cached_input_mtok_nanos: int = 0

    @classmethod
    def of(cls, prices: MtokPrices, factor: Decimal = Decimal(1)) -> "TokenPrices":
        cached = prices.input_mtok if prices.cached_input_mtok is None else prices.cached_input_mtok
        return cls(*(int(to_nanos(price) * factor) for price in (prices.input_mtok, prices.output_mtok, cached)))

    @classmethod
    def for_batches(cls, prices: ModelPrices) -> "TokenPrices":
        assert prices.batch_factor is not None
        return cls.of(prices, prices.batch_factor)

    def charge(self, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> int:
        """Returns the price in nanos, rounded up so that many tiny requests are not free.

        `cached_tokens` are a part of `input_tokens`.
        """
        millionths = (
            (input_tokens - cached_tokens) * self.input_mtok_nanos
            + cached_tokens * self.cached_input_mtok_nanos
            + output_tokens * self.output_mtok_nanos
        )
        return -(-millionths // 1_000_000)

    def for_an_hour(self, input_tokens_per_s: float, output_tokens_per_s: float) -> int:
        """Returns the price of an hour of tokens at these rates."""
        return self.charge(round(3600 * input_tokens_per_s), round(3600 * output_tokens_per_s))

    def output_within(self, nanos: int, input_tokens: int) -> int:
        """Returns the most output tokens that `nanos` pays for beside the input. Output must not be free."""
        return (nanos * 1_000_000 - input_tokens * self.input_mtok_nanos) // self.output_mtok_nanos


class SnapshotVersion(NamedTuple):
    """Orders the snapshots. Numbers can be compared only within one epoch."""

    epoch: str
    """Identifies one start of the ledger."""
    number: int

    def covers(self, other: "SnapshotVersion") -> bool:
        """Says whether this version is the same as `other` or is known to be later."""
        return self.epoch == other.epoch and self.number >= other.number


@dataclass(frozen=True)
class PublishedBooking:
    """What the gateways are told of a booking that is active, or about to be."""

    id: str
    tenant: str
    active: bool
    """The booking has begun, rather than being about to."""
    keys: frozenset[str] = frozenset()
    """If any keys are named here, only they may use the booking."""
    seat: Seat | None = None
    lends: bool = False
    """Spot requests that can be preempted may use the booking's capacity while it is idle."""
    is_on_untrusted_host: bool = False

    @property
    def takes_loras(self) -> bool:
        """A seat's speed was measured without an adapter, and an untrusted host is given none."""
        return not (self.seat or self.is_on_untrusted_host)

    def is_for(self, tenant: str, key: str) -> bool:
        """Says whether a request made with this key runs under the booking."""
        return tenant == self.tenant and (not self.keys or key in self.keys)


@dataclass(frozen=True)
class Replica:
    """One engine or provider that serves a model, with all that a gateway needs to schedule and send requests to it."""

    id: str
    slots: int
    dialect: Dialect
    served_name: str
    node: str | None = None
    """The gateway on this node schedules the replica. It is an engine's own node, or the ledger's for a provider."""
    state: EngineState = "ready"
    generation: int = 0
    url: str = "http://engine/v1"
    socket: str | None = None
    is_provider: bool = False
    api_key_env: str | None = None
    api_key: str | None = field(default=None, repr=False)
    """The operator has stored this key under the name in `api_key_env`, and it takes the place of that variable."""
    api_version: str | None = None
    overflow_only: bool = False
    context: int | None = None
    """It may be less than the route's. A provider's is None if it is neither written nor reported."""
    kv_tokens: int | None = None
    """The KV cache holds this many tokens in all. It is None if there is a full context for every slot."""
    prefill_per_step: int | None = None
    """Slotbook started the engine with this cap on the prompt tokens of one step."""
    has_priorities: bool = False
    """The engine orders its waiting requests by the priority that each is sent with."""
    profile: Profile | None = None
    bookings: tuple[PublishedBooking, ...] = ()
    spot_slots: int | None = None
    """New spot requests may fill only this many slots. It is None if no booking limits them."""
    spot_preempt_above: int | None = None
    """Running spot requests beyond this many slots have had their grace period, and are preempted."""
    devices: frozenset[str] = frozenset()
    verification: VerificationSpec | None = None
    """Says how to check and profile the replica. It is None for one that gets neither."""
    weights_id: str | None = None
    """Replicas with the same value can continue each other's answers. With None, it cannot continue any."""
    tokenizer: str | None = None
    """The path of the model's tokenizer.json on the replica's node, if gateways are to count prompts with it."""
    cost: TokenPrices | None = None
    """A provider charges the operator these prices."""
    is_outside: bool = False
    """The replica is a provider outside the cluster."""
    takes_tools: bool = True
    loras: Mapping[str, str] = field(default_factory=dict)
    """Maps the key of each LoRA adapter that the replica serves to what the engine knows it by."""
    takes_batches: bool = True
    """Batches may use it without a booking. A provider that charges takes them only if the model has nothing else."""
    is_batch_only: bool = False
    """The engine is beyond `max_replicas`. It takes no spot work, so that its device can be given up at any moment."""
    host: HostTerms | None = None
    """The engine runs on this host, and is reached through its tunnel."""
    tokenizer_node: str | None = None
    """A host's files are never read, so its `tokenizer` lies on this node of the cluster."""

    @property
    def is_untrusted(self) -> bool:
        """Says whether only tenants that have opted in may use the replica, and none of its claims is believed."""
        return self.host is not None and not self.host.trusted

    def own_salt(self, cache_salt: str) -> str:
        """A host sees the salts that it is sent, so it gets ones that mean nothing to any other replica."""
        return hmac.digest(cache_salt.encode(), self.host.name.encode(), "sha256").hex() if self.host else cache_salt

    @property
    def charges(self) -> bool:
        """Says whether the replica is a provider that the operator pays for each request, or may."""
        return self.is_outside or self.cost is not None

    @property
    def address(self) -> tuple[str, str]:
        """Names the server and its model, by which what was learned of them is kept when the configuration changes."""
        return self.host.name if self.host else self.url, self.served_name

    def continues(self, weights_id: str) -> bool:
        """Says whether this replica can continue an answer that was begun with those weights."""
        return self.weights_id is not None and (
            self.weights_id == weights_id or ANY_WEIGHTS in (self.weights_id, weights_id)
        )

    @property
    def is_changing(self) -> bool:
        """Says whether the replica is loading, or a booking is about to begin on it."""
        return self.state in ("loading", "restarting") or not all(booking.active for booking in self.bookings)


class RouteLora(NamedTuple):
    """A LoRA adapter of a route's model."""

    name: str
    key: str
    """It changes with the adapter's source, so that no answer goes on, and no prefix is expected, under another."""
    prices: TokenPrices
    listed_prices: Mapping[str, str | None]
    tenants: tuple[str, ...] | None = None
    problem: str | None = None
    """Says why no engine will serve it, so that its requests need not wait."""
    batch_prices: TokenPrices = TokenPrices()

    def is_open_to(self, tenant: str | None) -> bool:
        """Staff have no tenant, and may know of every adapter."""
        return self.tenants is None or tenant is None or tenant in self.tenants


class RouteOutage(NamedTuple):
    """Says why a booking or a model has no replica, when the cause is not that one is loading."""

    reason: str
    """A sentence that tenants may read."""
    wait_s: float = 0
    """A request waits this long for the outage to end. It is 0 if the end is not expected soon."""


@dataclass(frozen=True)
class Route:
    """Everything that a gateway knows of one model: its limits, prices, replicas and bookings."""

    model: str
    context: int
    slots: int
    """The model's largest replica has this many slots."""
    task: Task = "generate"
    prices: TokenPrices = field(default_factory=TokenPrices)
    long_input: int | None = None
    """A request with more input tokens than this is of the long-context class."""
    long_slots: int | None = None
    """Long-context requests may fill at most this many slots of one replica."""
    pace_seats: bool = False
    stall_s: float = 300
    """A replica that gives no token for this many seconds has stalled."""
    replicas: tuple[Replica, ...] = ()
    surplus: frozenset[str] = frozenset()
    """The ids of the engines beyond `min_replicas`. As many are unloaded if they are left idle."""
    bookings: tuple[PublishedBooking, ...] = ()
    """The bookings that are active or about to be, whether or not they have a replica now."""
    covered: frozenset[str] = frozenset()
    """Running requests of these bookings cost nothing. They are those in `bookings` and those that just completed."""
    problem: str | None = None
    """Says why no engine will serve spot requests, so that they need not wait for one."""
    outages: Mapping[str, RouteOutage] = field(default_factory=dict)
    """Maps a booking's id, or the model's name for spot requests, to the outage that affects it."""
    removed: bool = False
    """The operator has removed the model, so it takes no new requests."""
    fallbacks: tuple[str, ...] = ()
    """These models may answer in this one's place, in this order."""
    is_context_assumed: bool = False
    """The context is that assumed of a provider, since neither it nor the configuration gives one."""
    configured_context: int | None = None
    """The context that the model's configuration gives, or its default. A seat without a size keeps this much."""
    listed_prices: Mapping[str, str | None] = field(default_factory=dict)
    """Tenants are shown these, which are `ModelPrices.listed`."""
    loras: Mapping[str, RouteLora] = field(default_factory=dict)
    """Maps the name of each adapter to its terms."""
    lora: RouteLora | None = None
    """A route that `through` has made is for the requests to this adapter."""
    batch_prices: TokenPrices = TokenPrices()
    untrusted_hosts_can_serve: bool = False
    """The `problem` does not hold for tenants that have opted in."""
    may_rent: bool = False
    """A rented machine might end the `problem`, so the requests that are refused for it count as waiting."""
    rented: frozenset[str] = frozenset()
    """These engines of `surplus` keep a rented machine, so new work goes to them only if the others are full."""

    def problem_for(self, *, opted_in: bool) -> str | None:
        return None if opted_in and self.untrusted_hosts_can_serve else self.problem

    def for_batches(self) -> "Route":
        """Returns the route for a batch's requests, which have time to wait for the model that they name."""
        return replace(self, prices=self.batch_prices, fallbacks=())

    def through(self, lora: RouteLora) -> "Route":
        """Returns the route for an adapter's requests. Providers, fallbacks and seats are the base model's alone."""
        engines = tuple(replica for replica in self.replicas if not (replica.is_provider or replica.is_untrusted))
        whole = tuple(booking for booking in self.bookings if booking.takes_loras)
        priced = replace(self, prices=lora.prices, listed_prices=lora.listed_prices, batch_prices=lora.batch_prices)
        return replace(priced, lora=lora, replicas=engines, bookings=whole, fallbacks=())


@dataclass(frozen=True)
class Snapshot:
    """The part of the ledger's state that gateways work from. Every gateway is sent the same one."""

    version: SnapshotVersion
    callers: Mapping[str, Caller]
    """Maps the SHA-256 of each working key to its caller."""
    routes: Mapping[str, Route]
    config: GatewayConfig
    secret: bytes = field(default=b"", repr=False)
    """The gateways share this secret, which protects their peer ports and salts tenants' prompt caches."""
    ledger_node: str | None = None
    nodes: frozenset[str] = frozenset()
    """Slotbook uses these nodes of the cluster."""
    recalled: frozenset[str] = frozenset()
    """The gateways are to give back the unspent part of their leases for these tenants."""
    settled: bool = False
    """Every engine that is required has loaded, has failed or does not fit."""
    draining: bool = False
    """Slotbook is shutting down, so no new request is admitted."""
    stopping: bool = False
    """The grace period for running requests is over."""
    read_only: bool = False
    ledger_build: str = ""
    """A gateway of another build than this is about to be replaced."""
    is_ledger_retiring: bool = False
    """The ledger is being replaced, so what needs it should wait rather than fail."""
    handovers: int = 0
    """Raising this forces a new version, by which the ledger tells a node's new gateway from its old one."""
    sign_ins: Mapping[str, SignIn] = field(default_factory=dict)
    """Maps the SHA-256 of each console cookie to its session."""
    feeds: Mapping[str, str] = field(default_factory=dict)
    """Maps the SHA-256 of each calendar feed's secret to its tenant's name, or its member's id."""
    oidc: OidcConfig | None = None
    model_names: Mapping[str, str] = field(default_factory=dict)
    """Maps every name that clients may send to the model whose route serves it."""
    batches: Mapping[str, PublishedBatch] = field(default_factory=dict)
    """The batches that have not ended, by id and oldest first."""

    keyring: Keyring | None = field(default=None, compare=False, repr=False)
    """The callers and sign-ins are looked up here, unless the snapshot was sent whole."""

    @classmethod
    def of(cls, version: SnapshotVersion, tables: Tables) -> "Snapshot":
        """Returns the snapshot that the publisher's tables hold. Its keys, sign-ins and feeds go on following them."""
        keyring, written = Keyring(tables), tables["fields"]
        # The ledger may be of a later build, which has more fields.
        known = {part.name: written[part.name] for part in fields(cls) if part.name in written}
        known["routes"] = {model: tables["routes"][model] for model in written.get("routes", ())}
        return cls(
            version, keyring.by_secret, sign_ins=keyring.sign_ins, feeds=tables["feeds"], keyring=keyring, **known
        )

    @cached_property
    def callers_by_id(self) -> Mapping[str, Caller]:
        return self.keyring.by_id if self.keyring else {caller.key: caller for caller in self.callers.values()}


class SnapshotChanges(NamedTuple):
    """A gateway has the snapshot of this version once it has taken the last page."""

    version: SnapshotVersion
    page: ChangePage
