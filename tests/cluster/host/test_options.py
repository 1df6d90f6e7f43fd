"""What a machine's owner types, and what is remembered of it."""

from dataclasses import fields, replace

import pytest

from cluster.cli.hours import read_hours
from cluster.cli.join import JoinOptions, offered_devices, read_settings
from cluster.common.errors import SlotbookError
from cluster.common.units import GIB
from cluster.host.address import cluster_url
from cluster.host.folder import HostFolder, HostSettings
from cluster.protocol.hosts import HostToken
from cluster.protocol.hours import DAY_MINUTES, Hours
from tests.support.locations import FIXTURES

URL, TOKEN = "https://gpus.example.com:8443", str(HostToken("home", "0" * 48, "1" * 64))
NIGHTS = Hours("Europe/Berlin", ((19 * 60, 32 * 60),))
KNOWN = HostSettings(URL, TOKEN, 2, ("1",), NIGHTS, ("--dtype", "hub-token"), 50 * GIB)


def options(**given):
    return JoinOptions(**dict.fromkeys(part.name for part in fields(JoinOptions)) | given)


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("SLOTBOOK_JOIN_TOKEN", raising=False)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((f"{URL}{rest}", URL) for rest in ("", "/", "/v1", "/v1/", "/api/v1/tunnel", "/console#hosts", "/v1/models")),
        *((typed, URL) for typed in ("gpus.example.com:8443", " 'HTTPS://GPUs.example.com:8443'\r\n", f"<{URL}>")),
        ("example.com/gpus/v1", "https://example.com/gpus"),
        ("localhost:8000", "http://localhost:8000"),
        ("[::1]:8000/", "http://[::1]:8000"),
        ("10.0.0.5:8443", "https://10.0.0.5:8443"),
    ],
)
def test_a_url_is_taken_as_people_type_it(typed, meant):
    assert cluster_url(typed) == meant


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        *((f"http://{host}", "only over https") for host in ("10.0.0.5", "127.0.0.1.example.com", "a.localhost")),
        *((typed, "not the cluster's URL") for typed in ("", "https://", "a b", "x:99999", "https://me:secret@x", "[")),
        (TOKEN, "SLOTBOOK_JOIN_TOKEN"),
    ],
)
def test_a_url_that_is_unsafe_or_none_is_refused_without_being_quoted(typed, cause):
    with pytest.raises(SlotbookError, match=cause) as refused:
        cluster_url(typed)
    assert "secret" not in str(refused.value) and TOKEN not in str(refused.value)


@pytest.mark.parametrize(
    ("typed", "days", "ranges"),
    [
        *((typed, [0, 1, 2, 3, 4], [(19, 32)]) for typed in ("mon-fri 19:00-08:00", "Weekdays 7pm to 8 AM")),
        ("Monday \N{EN DASH} Friday: 19.00 \N{EN DASH} 08.00", [0, 1, 2, 3, 4], [(19, 32)]),
        ("22-7", range(7), [(22, 31)]),
        *((typed, [5, 6], [(0, 24)]) for typed in ("weekends", "sat,sun 0:00-24:00", "sat 12am-12am; sun;")),
        ("sun 0-8, 12pm-1pm", [6], [(0, 8), (12, 13)]),
    ],
)
def test_hours_are_taken_as_people_type_them(typed, days, ranges):
    windows = [(day * DAY_MINUTES + 60 * a, day * DAY_MINUTES + 60 * b) for day in days for a, b in ranges]
    assert read_hours([typed], "UTC").windows == tuple(windows)


@pytest.mark.parametrize(
    "typed", ["", "nights", "mon 19:00", "25-3", "9:60-10", "9-5pm", "13pm-2am", "9-17 mon", "1-234"]
)
def test_hours_that_are_unclear_are_refused(typed):
    with pytest.raises(SlotbookError, match="--hours: "):
        read_hours([typed], "UTC")


def test_without_a_url_the_last_offer_stands_and_flags_change_it():
    assert read_settings(options(), KNOWN) == KNOWN
    changed = read_settings(options(hours=["all"], devices=["all"], allow=["none"], disk="1.5 TB"), KNOWN)
    assert changed == replace(KNOWN, hours=None, devices=None, allows=(), disk_bytes=15 * 10**11)


def test_with_a_url_nothing_stays_allowed_that_is_not_typed():
    typed = options(url=f"{URL}/", allow=["Media_URLs,--enforce_eager"], hours=["mon 19-8"], timezone="europe/berlin")
    assert read_settings(typed, KNOWN) == HostSettings(
        URL, TOKEN, hours=NIGHTS, allows=("--enforce-eager", "media-urls")
    )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"url": "gpus.exampel.com:8443"}, "Set SLOTBOOK_JOIN_TOKEN"),
        ({"allow": ["everything"]}, "engine-args: any flag"),
        ({"disk": "200"}, "with its unit"),
        ({"timezone": "UTC"}, "give those too"),
        ({"hours": ["9-17"], "timezone": "Mars"}, "not a time zone"),
    ],
)
def test_a_mistake_is_explained(given, cause):
    with pytest.raises(SlotbookError, match=cause):
        read_settings(options(**given), KNOWN)


def test_devices_are_named_by_number_or_id():
    def offered(*names):
        devices, ids = offered_devices("home", replace(KNOWN, devices=names))
        return ids, devices[-1].bookable

    assert offered("1", "Simulated-home-0") == (("simulated-home-0", "simulated-home-1"), False)
    assert offered("CPU") == (("cpu-home",), True)
    with pytest.raises(SlotbookError, match=r"no device '2'. It has cpu, 0 \(Simulated GPU\), 1"):
        offered("2")


def test_the_settings_that_the_first_release_of_hosts_saved_are_read(tmp_path):
    assert HostFolder(FIXTURES / "host-format-1").settings() == KNOWN
    (tmp_path / "host.json").write_text("{")
    with pytest.raises(SlotbookError, match="damaged"):
        HostFolder(tmp_path).settings()
