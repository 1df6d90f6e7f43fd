"""Writes a fleet's last month and its coming one as sample data, in the form that the ledger would have."""

import random
import uuid
from datetime import timedelta
from itertools import count, groupby

from cluster.booking.pricing import time_charge
from cluster.config.schema import LONGEST_GRACE
from cluster.control.bookings.records import BookingChecked, BookingEnded, BookingMade, BookingStarted
from cluster.control.devices import DeviceSeen
from cluster.control.keys.records import KeyCreated
from cluster.control.registry import SCHEMA
from cluster.control.tenants import CreditAdded, TenantCreated
from cluster.ledger import records
from cluster.ledger.log import Log
from cluster.ledger.stores import Folder
from cluster.protocol.booking import Seat
from cluster.protocol.callers import sha256
from cluster.protocol.records import UsageRecord, UsageShipped
from tests.support.builders import gpu, model

H100, L40S = "NVIDIA H100 80GB HBM3", "NVIDIA L40S"
HOUR_PRICES = {H100: "3.20", L40S: "1.10"}
SHARED, SEAT_RATE, SLOTS = "llama-3.1-8b", 40, 8
GIB_OF = {"qwen3-32b": 68, "gemma-3-27b": 60, "mistral-small-24b": 54, SHARED: 30, "qwen3-coder-14b": 36, "phi-4": 34}
TEAMS = {
    "search": ["production", "staging", "evals"],
    "support": ["help-desk", "nightly-summaries"],
    "research": ["notebooks", "sweeps"],
    "code-review": ["ci"],
    "translation": ["batch"],
    "analytics": ["reports"],
}
HOUR, DAY, NANOS = timedelta(hours=1), timedelta(days=1), 10**9


def key_of(team):
    return f"sample-{team}-{TEAMS[team][0]}"


def devices(nodes, each):
    chance, kinds = random.Random(0), [(H100, 80), (H100, 80), (L40S, 48)]
    return [
        gpu(f"GPU-{uuid.UUID(int=chance.getrandbits(128))}", f"node-{node + 1:02}", type=kind, gib=gib)
        for node in range(nodes)
        for kind, gib in [kinds[node % 3]] * each
    ]


def config(*, warm):
    prices = {"input_mtok": "0.90", "output_mtok": "2.70", "seat_tok_s_hour": "0.005"}
    terms = {"slots": SLOTS, "prices": prices}
    models = [model(name, gib, min_replicas=int(warm and name == SHARED), **terms) for name, gib in GIB_OF.items()]
    return {"prices": {"gpu_hour": HOUR_PRICES}, "capacity": {"gpus_at_once": 1000}, "models": models}


class Month:
    """Collects the sample's changes. `now` is in the time zone whose working hours the teams keep."""

    def __init__(self, devices, now):
        self.devices, self.now, self.bookings = devices, now, 0
        self._midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
        self._chance, self._changes, self._journals = random.Random(8), [], count()
        self._began = self._midnight - 30 * DAY
        seen = (DeviceSeen(device=d.id, node=d.node, device_type=d.type) for d in devices)
        self._note(self._began, "ledger", *seen)
        for number, team in enumerate(TEAMS):
            self._add_team(team, len(devices) * NANOS * (1500 - 200 * number) if number < 4 else None)

    def book(self, days, *, traffic):
        """Fills these days, counted from today, with bookings. One device in twelve gets seats."""
        for day in days:
            for number, device in enumerate(self.devices):
                (self._seats if number % 12 == 4 else self._whole)(device, self._midnight + day * DAY, traffic)
        return self

    def add_spot_traffic(self):
        for day in (self._began + n * DAY for n in range(1, 31)):
            for team in TEAMS:
                for name in self._chance.sample(list(GIB_OF), 3):
                    device = self._chance.choice([d for d in self.devices if self._fits(name, d)])
                    requests = self._chance.randrange(40, 160) // (3 if day.weekday() > 4 else 1)
                    self._ship(team, name, device, day, day + DAY, requests, 0.04)
        return self

    def write(self, paths):
        log, changes = Log(Folder(paths.ledger), SCHEMA), sorted(self._changes, key=lambda change: change.at)
        # A record holds only changes of about one moment, since the ledger forgets what ended a while ago.
        for _, together in groupby(changes, lambda change: (change.at - self._began) // LONGEST_GRACE):
            log.append(list(together))

    def _note(self, at, actor, *events):
        self._changes.append(records.Change(at=at, actor=actor, events=events))

    def _add_team(self, team, credit):
        events = [TenantCreated(tenant=team, prepaid=bool(credit))]
        if credit:
            events.append(CreditAdded(tenant=team, nanos=credit))
        for name in TEAMS[team]:
            secret = sha256(f"sample-{team}-{name}")
            events.append(KeyCreated(key=_key_id(team, name), tenant=team, sha256=secret, name=name))
        self._note(self._began, "operator", *events)

    def _fits(self, name, device):
        return (GIB_OF[name] > 48) == (device.type == H100)

    def _whole(self, device, day, traffic):
        chance, names = self._chance, [name for name in GIB_OF if self._fits(name, device)]
        hour = chance.choice([0.5, 1, 2, 5, 7, 8, 9])
        while hour + (hours := chance.choice([3, 3, 3.5, 4, 5, 6, 8])) <= 24:
            team, name = chance.choice(["search", *TEAMS]), chance.choice(names)
            nanos = round(float(HOUR_PRICES[device.type]) * NANOS)
            self._booking(team, name, device, day + hour * HOUR, hours, nanos, None, traffic)
            hour += hours + chance.choice([0.5, 0.5, 1, 2, 3, 5] if day < self.now + 3 * DAY else [1, 3, 6, 12])

    def _seats(self, device, day, traffic):
        for team, hour, hours, streams in (("search", 7, 13, 2), ("support", 9, 8, 3), ("code-review", 12, 10, 2)):
            seat, nanos = Seat(SEAT_RATE, streams, batch=SLOTS), 5_000_000 * SEAT_RATE * streams
            self._booking(team, SHARED, device, day + hour * HOUR, hours, nanos, seat, traffic)

    def _booking(self, team, name, device, start, hours, hour_nanos, seat, traffic):
        booking, end = f"bk_{self._chance.getrandbits(64):016x}", start + hours * HOUR
        kind, key = "seat" if seat else "gpu", _key_id(team, self._chance.choice(TEAMS[team]))
        terms = {"model": name, "devices": (device.id,), "hour_nanos": hour_nanos, "seat": seat, "floats": False}
        made = BookingMade(booking=booking, tenant=team, kind=kind, start=start, end=end, lead_s=60, **terms)
        self._note(max(self._began, min(start, self._midnight) - self._chance.randrange(1, 72) * HOUR), key, made)
        self.bookings += 1
        if start < self.now:
            checked = BookingChecked(booking=booking, result="passed")
            self._note(start, "ledger", checked, BookingStarted(booking=booking, start=start, end=end))
            if traffic:
                requests = round(hours * (120 if end > self.now else 8))
                self._ship(team, name, device, start, end, requests, 0.2 if seat else 0.65, tier=kind, booking=booking)
        if end < self.now:
            nanos = time_charge(hour_nanos, end - start)
            self._note(end, "ledger", BookingEnded(booking=booking, state="completed", end=end, nanos=nanos))

    def _ship(self, team, name, device, start, end, requests, busy, tier="spot", booking=None):
        chance, runs = self._chance, []
        busy_ms = int(1000 * busy * chance.uniform(0.6, 1.4) * (end - start).total_seconds() / requests)
        for at in sorted(start + chance.random() * (end - start) for _ in range(requests)):
            prompt, answer = chance.randrange(2000, 30_000), chance.randrange(200, 3000)
            run = UsageRecord(
                **{"id": f"{chance.getrandbits(96):024x}", "at": at, "tenant": team, "model": name, "tier": tier},
                **{"key": _key_id(team, chance.choice(TEAMS[team])), "replica": f"{name}@{device.id}"},
                **{"input_tokens": prompt, "output_tokens": answer, "busy_ms": busy_ms, "outcome": "completed"},
                booking=booking,
                nanos=0 if booking else 900 * prompt + 2700 * answer,
                tokens_per_s=SEAT_RATE * chance.uniform(1.02, 1.7) if tier == "seat" else None,
            )
            runs += [run] if at < self.now else []
        if runs:
            shipped = UsageShipped(journal=f"sample-{next(self._journals)}", first=0, runs=tuple(runs))
            self._note(min(end, self.now), "gateway", shipped)


def _key_id(team, name):
    return f"key_{sha256(team + name)[:16]}"
