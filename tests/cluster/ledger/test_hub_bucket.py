"""These tests keep the log in a stand-in for a bucket on the hub."""

import os
from contextlib import closing

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from cluster.cli.ledger_work import open_for_serving
from cluster.cli.main import app
from cluster.common.errors import SlotbookError, Unavailable
from cluster.common.paths import Paths
from cluster.config.schema import Config, LedgerConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.registry import SCHEMA
from cluster.ledger.bucket_address import locate
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Bucket, SharedStores
from tests.support.compaction import SUM, compact, fill, replayed, totals
from tests.support.hub_bucket import CREDENTIALS, HubBucket
from tests.support.world import AS_OPERATOR, World

URL = "hf://buckets/Lab/logs/slotbook"


@pytest.fixture
def hub(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    with closing(HubBucket()) as hub:
        # Should a guard fail, the client asks the stand-in and no metadata address.
        for name, value in (CREDENTIALS | {"AWS_METADATA_ENDPOINT": hub.url}).items():
            monkeypatch.setenv(name, value)
        hub.config = LedgerConfig(url=URL, endpoint=hub.url)
        yield hub


async def test_a_new_head_finds_the_log_and_the_certificate_and_fences_out_the_old(hub, paths):
    open_for_serving(Config(ledger=hub.config), paths)
    old = await World(paths, ledger=hub.config).open()
    for number in range(10):
        await old.book(at=60 * (number + 1))
    certificate = await old.ledger.certificates.view()

    new = await World(Paths(paths.state.with_name("new"), paths.cache), ledger=hub.config).open()
    assert (len(new.state[LIVE_BOOKINGS]), await new.ledger.certificates.view()) == (10, certificate)
    with pytest.raises(Unavailable):
        await old.services.tenants.create(AS_OPERATOR, "late", None)
    assert "is whole" in CliRunner().invoke(app, ["ledger", "verify", "--state-dir", str(paths.state)]).stdout
    assert all(name.startswith("slotbook/") for name in hub.files)
    assert not (paths.ledger.exists() or paths.tls.exists())
    assert hub.cdn.headers
    assert not [one for one in hub.cdn.headers if "HFAK" in str(one) or "authorization" in str(one).lower()]


def test_responses_and_files_follow_the_log_whatever_is_set_for_another_store(hub, paths, monkeypatch):
    other = {"ENDPOINT_URL": hub.cdn.url, "ENDPOINT_URL_S3": hub.cdn.url, "REGION": "eu-west-1"}
    for name, value in (other | {"VIRTUAL_HOSTED_STYLE_REQUEST": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    for store in SharedStores.open(hub.config, paths):
        for name in ("file/0", "file/1", "output/0"):
            store.create(name, b"0123456789")
        with pytest.raises(FileExistsError):
            store.create("file/0", b"other")
        assert (store.read_range("file/1", 2, 3), store.read_range("file/2", 2, 3)) == (b"234", None)
        assert sorted(store.folders()) == ["file", "output"]
        store.delete_folder("file")
        store.rename("output/0", "kept")
        assert store.sizes() == {"kept": 10}
    assert sorted(hub.files) == ["slotbook/.files/kept", "slotbook/.runs/kept"]


async def test_a_local_log_is_backed_up_to_the_hub_and_restored_from_it(hub, paths, tmp_path):
    await (await World(paths).open()).book(at=60)
    for command, state in (("backup", paths.state), ("restore", tmp_path / "restored")):
        arguments = ["ledger", command, URL, "--endpoint", f"{hub.url}/Lab", "--state-dir", str(state)]
        assert "Copied" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert len((await World(Paths(tmp_path / "restored", paths.cache)).open()).state[LIVE_BOOKINGS]) == 1


def test_a_gateway_that_overwrites_is_refused_at_the_start(hub, paths):
    hub.honours_conditions = False
    with pytest.raises(SlotbookError, match="overwrites files"):
        open_for_serving(Config(ledger=hub.config), paths)


def test_a_bucket_that_anyone_can_read_is_refused_at_the_start(hub, paths):
    hub.is_public = True
    with pytest.raises(SlotbookError, match="Make it private"):
        open_for_serving(Config(ledger=hub.config), paths)
    assert not hub.files


def test_a_bucket_that_does_not_exist_is_named(hub, paths):
    with pytest.raises(SlotbookError, match="hf://buckets/Lab/other cannot be used"):
        open_for_serving(Config(ledger=LedgerConfig(url="hf://buckets/Lab/other", endpoint=hub.url)), paths)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_ACCESS_KEY_ID", "", "Generate S3 credentials"),
        ("AWS_SECRET_ACCESS_KEY", " ", "Generate S3 credentials"),
        ("AWS_SECRET_ACCESS_KEY", "hf_token", "a hub token is none"),
        ("AWS_SESSION_TOKEN", "amazons", "Unset it"),
    ],
)
def test_without_its_own_keys_nothing_is_sent(hub, paths, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SlotbookError, match=cause):
        open_for_serving(Config(ledger=hub.config), paths)
    assert hub.requests == 0


def test_a_url_names_the_gateway_of_its_namespace(hub):
    for url in (f"{URL}/", "https://huggingface.co/buckets/Lab/logs/slotbook"):
        bucket, prefix, settings = locate(LedgerConfig(url=url))
        assert (bucket, prefix, settings["endpoint"]) == ("logs", "slotbook", "https://s3.hf.co/Lab")
    for keys in ({"url": "hf://buckets/Lab"}, {"url": "hf://Lab/logs"}, {"url": URL, "instance_credentials": True}):
        with pytest.raises(ValidationError):
            LedgerConfig(**keys)


def test_the_log_is_compacted_there(hub, paths, monkeypatch):
    monkeypatch.setattr("cluster.ledger.segments.SIZE", 5)
    compact(reader := fill(store := Bucket(hub.config), paths.projection, 11), SUM)
    assert sorted(number for number, _ in store.stamps()) == [1, 11]
    assert replayed(store) == totals(Reader(store, Projection(SCHEMA))) == totals(reader)
