"""Models, the configuration and providers' keys change on a fake clock, beside bookings and across restarts."""

import json
from dataclasses import replace

import pytest

from cluster.common.errors import Conflict, Invalid, Unavailable
from cluster.common.sealing import Sealer
from cluster.config.changes import as_written
from cluster.config.file import keys_from_settings, load_config
from cluster.control.capacity import current_capacity
from cluster.control.models.records import MODEL_CHANGES
from cluster.control.provider_keys import PROVIDER_KEYS
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.callers import OPERATOR, BootInfo, Caller, ChangeContext
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR, MINUTE, MODELS, World

THEIRS = {
    "name": "theirs",
    "providers": [{"url": "http://127.0.0.1:1", "exclusive": True}, {"url": "http://127.0.0.1:2"}],
    "prices": {"seat_tok_s_hour": "1"},
}


async def model_set(w, name, *settings):
    return (await w.services.models.change(AS_OPERATOR, name, keys_from_settings(settings))).settings


@pytest.fixture
def from_file(paths):
    """Starts a world from a file, which `w.edit` writes again with some sections replaced."""
    file, written = (
        paths.state / "slotbook.yaml",
        {"prices": {"gpu_hour": "3.60"}, "models": as_written([*MODELS, THEIRS])},
    )

    def edit(**sections):
        file.write_text(json.dumps(written | sections))

    async def start():
        edit()
        w = World(paths)
        w.config, w.file, w.edit, w.models = load_config(file), file, edit, written["models"]
        await w.open(BootInfo("boot", config_file=str(file)))
        w.ledger.plane.until_observed = w.look
        return w

    return start


async def reload(w):
    shown, _ = await w.ledger.reloader.preview(OPERATOR)
    return await w.ledger.reloader.reload(AS_OPERATOR, shown.confirmation)


def changes_in(listed):
    return {change.key: (change.old, change.new) for change in listed}


async def test_a_price_changes_under_a_booking_which_keeps_its_engine_and_its_price(from_file):
    w = await from_file()
    await w.profile()
    seat = await w.active(rate=10)
    w.steps.clear()
    settings = await model_set(w, "m", "prices.output_mtok=5", "prices.seat_tok_s_hour=0.03")
    assert settings["prices"] == {"input_mtok": "1", "output_mtok": "5", "seat_tok_s_hour": "0.03"}
    await w.run(minutes=1)
    assert w.ledger.plane.snapshot.routes["m"].prices.output_mtok_nanos == 5 * 10**9
    assert (w.steps, (await w.view(seat)).state, (await w.view(seat)).price_nanos) == ([], "active", seat.price_nanos)
    assert (await w.book(rate=10)).price_nanos == pytest.approx(3 * seat.price_nanos)
    assert (await w.open()).ledger.plane.models["m"].prices.output_mtok == 5


async def test_an_unloaded_model_stays_so_and_keeps_the_engine_that_it_loaded_since(from_file):
    w = await from_file()
    await w.services.models.set_loaded(AS_OPERATOR, "m", loaded=False)
    await w.run(1)
    booking = await w.active()
    w.steps.clear()
    await model_set(w, "m", "prices.input_mtok=3")
    await w.run(5)
    assert (w.steps, (await w.view(booking)).state, list(w.ledger.plane.catalog.unloaded_at)) == ([], "active", ["m"])
    await model_set(w, "m", "min_replicas=1")
    assert w.ledger.plane.models["m"].min_replicas == 1


@pytest.mark.parametrize(
    ("name", "harmless", "harmful"),
    [
        (
            "m",
            ["max_replicas=2", "aliases=old-name", "engine=simulated"],
            ["context=512", "slots=2", "engine_args.seed=1"],
        ),
        (
            "theirs",
            ["providers.1=", "providers.0.dialect=vllm", "providers.1={url: 'http://127.0.0.1:3'}"],
            ["providers.0=", "providers.0.slots=2", "providers[0].exclusive=false", "context=4096"],
        ),
    ],
)
async def test_only_what_would_break_a_future_booking_is_refused(from_file, name, harmless, harmful):
    w = await from_file()
    await w.run(1)
    booking = await w.book(name, at=60, rate=10 if name == "theirs" else None)
    for setting in harmless:
        await model_set(w, name, setting)
    before = w.ledger.plane.models[name]
    for setting in harmful:
        with pytest.raises(Conflict, match=booking.id):
            await model_set(w, name, "prices.input_mtok=9", setting)
    assert w.ledger.plane.models[name] == before
    await w.services.bookings.cancel(AS_OPERATOR, booking.id)
    await model_set(w, name, harmful[0])


async def test_tables_merge_and_an_empty_value_unsets_a_key(from_file):
    w = await from_file()
    await model_set(w, "m", "engine_args=--seed -1 --no-x --keep=2 --gone a b", "engine_env={A: hush, B: 1}", "slots=2")
    changes = ("engine_args.seed=7", "engine_args.x=true", "engine_args.gone=", "engine_env.B=", "engine_env.C=")
    settings = await model_set(w, "m", *changes, "slots=", "prices.seat_tok_s_hour=", "idle_timeout=90m")
    assert (settings["engine_args"], settings["idle_timeout"]) == (["--keep=2", "--seed", "7", "--x"], "1h30m")
    assert (settings["engine_env"], w.ledger.plane.models["m"].engine_env) == ({"A": "hidden"}, {"A": "hush"})
    added = await model_set(w, "m", "providers.0.url=http://127.0.0.1:1")
    assert added["providers"] == [{"url": "http://127.0.0.1:1/v1"}]
    assert "slots" not in settings and "seat_tok_s_hour" not in settings["prices"]
    assert (await w.services.models.get(Caller("k", is_reader=True), "m")).settings["engine_args"] == "hidden"


async def test_a_wrong_change_names_its_key_and_records_nothing(from_file):
    w = await from_file()
    for setting, message in {
        "prices.output_mtk=1": "Did you mean output_mtok",
        "prices.output_mtk=": "Did you mean output_mtok",
        "prices.input_mtok=-1": "prices.input_mtok: -1 is not an amount",
        "prices.cached_input_mtok=9": "above input_mtok",
        "name=new": "aliases",
        "name=": "aliases",
        "providers.5.slots=1": "It has 2",
        "providers.0.api_key_env=UNSET_KEY": "provider-key set",
        "providers=": "needs a source",
    }.items():
        with pytest.raises(Invalid, match=message):
            await model_set(w, "theirs", setting)
    with pytest.raises(Conflict, match="already names m"):
        await model_set(w, "theirs", "aliases=m")
    await model_set(w, "theirs", "prices.seat_tok_s_hour=1")
    assert not w.state[MODEL_CHANGES]


async def test_a_reload_lists_and_makes_its_changes_and_names_those_that_need_a_restart(from_file):
    w = await from_file()
    booking = await w.active()
    await model_set(w, "other", "prices.input_mtok=7")
    m, other, theirs = w.models
    w.edit(
        models=[m | {"prices": m["prices"] | {"input_mtok": "4"}}, other | {"engine_env": {"TOKEN": "hush"}}, theirs],
        prices={"gpu_hour": "7.20"},
        capacity={"longest_booking": "2h"},
        gateway={"queue_size": 9, "run_timeout": "2h"},
        cache={"quota": 1000},
    )
    w.steps.clear()
    shown, _ = await w.ledger.reloader.preview(OPERATOR)
    assert changes_in(shown.changes) == {
        "prices.gpu_hour.default": ("3.60", "7.20"),
        "capacity.longest_booking": (None, "2h"),
        "gateway.queue_size": (None, 9),
        "models.m.prices.input_mtok": ("1", "4"),
        "models.other.prices.input_mtok": ("7", "1"),  # The edited entry takes over from the command.
        "models.other.engine_env": (None, {"TOKEN": "hidden"}),
    }
    assert changes_in(shown.needs_restart) == {"gateway.run_timeout": (None, "2h"), "cache.quota": (None, 1000)}
    assert (shown.restarts_engines, w.ledger.plane.snapshot.config.queue_size) == (["other"], 256)

    assert await w.ledger.reloader.reload(AS_OPERATOR, shown.confirmation) == shown
    await w.run(1)
    assert (w.steps, (await w.view(booking)).price_nanos, (await w.book(at=60)).price_nanos) == (
        ["inspect other on node"],
        10 * MINUTE,
        20 * MINUTE,
    )
    for _ in range(2):  # Ray restarts a ledger with the configuration of its first start.
        plane = w.ledger.plane
        assert (plane.snapshot.config.queue_size, plane.snapshot.routes["m"].prices.input_mtok_nanos) == (9, 4 * 10**9)
        assert (current_capacity(w.state).longest_booking.seconds, plane.config.cache.quota) == (7200, None)
        again = await reload(w)
        assert (again.changes, again.needs_restart, plane.is_deployed) == ([], shown.needs_restart, False)
        await w.open(w.boot)


async def test_a_change_that_an_edit_has_replaced_does_not_come_back_when_the_edit_is_undone(from_file):
    w = await from_file()
    await model_set(w, "m", "prices.output_mtok=7")
    w.edit(models=[w.models[0] | {"aliases": ["edited"]}, *w.models[1:]])
    await reload(w)
    w.edit()
    assert changes_in((await reload(w)).changes) == {"models.m.aliases": (["edited"], None)}
    assert (await w.open()).ledger.plane.models["m"].prices == MODELS[0].prices


async def test_a_default_that_is_written_out_takes_effect(from_file):
    w = await from_file()
    w.edit(models=[*w.models[:2], THEIRS | {"context": 4096}])
    assert changes_in((await reload(w)).changes) == {"models.theirs.context": (None, 4096)}
    assert w.ledger.plane.snapshot.routes["theirs"].context == 4096


async def test_a_file_that_is_bad_or_has_changed_since_it_was_shown_changes_nothing(from_file, monkeypatch):
    w = await from_file()
    booking, before, edited = await w.book(at=60), w.ledger.plane.config, {"gateway": {"queue_size": 9}}
    keyed = THEIRS | {"providers": [{"url": "http://127.0.0.1:1", "api_key_env": "UNSET_KEY"}]}
    for sections, refusal, message in [
        ({"modles": []}, Invalid, "line 1.*Did you mean models"),
        ({"models": [*w.models[:2], keyed]}, Invalid, "UNSET_KEY"),
        ({"models": w.models[1:]}, Conflict, f"removed under booking {booking.id}"),
        ({"models": [w.models[0] | {"slots": 1}]}, Conflict, f"slots of m cannot change under booking {booking.id}"),
    ]:
        w.edit(**edited, **sections)
        with pytest.raises(refusal, match=message):
            await w.ledger.reloader.reload(AS_OPERATOR, None)
    for spoil, message in [(lambda: w.file.write_text(""), "holds no"), (w.file.unlink, "No such file")]:
        spoil()
        with pytest.raises(Invalid, match=message):
            await reload(w)
    w.edit(**edited)
    shown, _ = await w.ledger.reloader.preview(OPERATOR)
    w.edit(gateway={"queue_size": 10})
    with pytest.raises(Conflict, match="has changed since it was shown"):
        await w.ledger.reloader.reload(AS_OPERATOR, shown.confirmation)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(w.ledger.plane.reader.log, "append", full_disk)
    with pytest.raises(Unavailable):
        await reload(w)
    assert (w.ledger.plane.config, w.ledger.plane.snapshot.config) == (before, before.gateway)


async def test_a_reload_that_is_sent_again_is_done_once(from_file):
    w, origin = await from_file(), ChangeContext(OPERATOR, "key", "request")
    w.edit(gateway={"queue_size": 9})
    code = (await w.ledger.reloader.preview(OPERATOR))[0].confirmation
    assert [len((await w.ledger.reloader.reload(origin, code)).changes) for _ in range(2)] == [1, 0]


async def test_under_deploy_the_last_drivers_file_is_reloaded_and_outlasts_the_ledger(world, paths):
    w, file = await world(), paths.state / "deployed.yaml"
    with pytest.raises(Conflict, match="without --config"):
        await reload(w)
    file.write_text("gateway: {queue_size: 9}\ncluster: {port: 9}")
    await w.ledger.session.take_over(w.config, None, str(file))
    assert [change.key for change in (await reload(w)).needs_restart] == ["cluster.port"]
    plane = (await w.open(w.boot)).ledger.plane
    assert (plane.is_deployed, plane.snapshot.config.queue_size, plane.boot.config_file) == (True, 9, str(file))


@pytest.mark.parametrize("variable", [None, "a passphrase"])
async def test_a_stored_key_opens_only_with_its_sealing_key(from_file, paths, monkeypatch, variable):
    def key_in_use():
        return w.ledger.plane.snapshot.routes["theirs"].replicas[0].api_key

    monkeypatch.setenv("SLOTBOOK_SEALING_KEY", variable or "")
    w = await from_file()
    await w.services.provider_keys.set(AS_OPERATOR, "THEIR_KEY", "sk-hush", None)
    await model_set(w, "theirs", "providers.0.api_key_env=THEIR_KEY")
    await w.open()
    assert (key_in_use(), paths.sealing_key.exists()) == ("sk-hush", not variable)
    assert "sk-hush" not in repr(w.ledger.plane.snapshot)
    with pytest.raises(Conflict, match="left without a key"):
        await w.services.provider_keys.remove(AS_OPERATOR, "THEIR_KEY")

    paths.sealing_key.unlink(missing_ok=True)
    monkeypatch.setenv("SLOTBOOK_SEALING_KEY", "another" if variable else "")
    await w.open(replace(w.boot, id="next"))
    assert key_in_use() is None and "provider-key set THEIR_KEY" in w.ledger.plane.target_state().faults[0]
    await w.services.provider_keys.set(AS_OPERATOR, "THEIR_KEY", "sk-new", None)
    assert (key_in_use(), w.ledger.plane.target_state().faults) == ("sk-new", ())


def test_a_log_keeps_its_sealed_keys(paths, monkeypatch):
    monkeypatch.setenv("SLOTBOOK_SEALING_KEY", "fixture")
    state = Reader(Folder(FIXTURES / "ledger-format-1-live-changes"), Projection(SCHEMA)).state
    assert Sealer(paths.sealing_key).open(state[PROVIDER_KEYS]["THEIR_KEY"].value.sealed) == "not-a-real-key"
