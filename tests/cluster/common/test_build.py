"""Values pass between two builds of Slotbook, and this build keeps the forms that the last release sends and reads.

At each release, run this file as a program to record its forms.
"""

import importlib
import inspect
import json
import pickle
import pkgutil
import subprocess

from cluster.common.build import BUILD, encode, field_names
from cluster.common.fence import Fenced
from cluster.config.schema import GatewayConfig
from cluster.protocol.heartbeat import HeartbeatReply
from cluster.protocol.snapshot import Replica, Route, Snapshot, SnapshotVersion
from tests.support.builders import model
from tests.support.locations import ROOT
from tests.support.next_build import install_next_build

RELEASED_FORMS = ROOT / "tests/fixtures/released-forms.json"
SENT_FROM = ("cluster.config", "cluster.protocol")
ECHO = """
import pickle, sys
from cluster.common.build import BUILD, encode
values = pickle.loads(sys.stdin.buffer.read())
sys.stdout.buffer.write(encode((BUILD, [value.novelty.size for value in values], values), for_any_build=True))
"""


def forms():
    """Maps each class that travels between processes to its fields, with a ? after each that has a default."""
    packages = map(importlib.import_module, SENT_FROM)
    names = [
        found.name for package in packages for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    found = {}
    for module in map(importlib.import_module, [*names, "serve_app.peers.messages"]):
        for name, kind in inspect.getmembers(module, inspect.isclass):
            if kind.__module__ == module.__name__ and field_names(kind) and not name.startswith("_"):
                fields = (p for p in inspect.signature(kind).parameters.values() if p.kind != p.VAR_KEYWORD)
                found[f"{module.__name__}:{name}"] = " ".join(p.name + "?" * (p.default is not p.empty) for p in fields)
    return found


def test_values_go_to_a_build_with_more_fields_and_classes_and_come_back_the_same(tmp_path):
    route = Route("m", 4096, 4, replicas=(Replica("m@gpu", 4, "vllm", "m"),))
    values = [
        Snapshot(SnapshotVersion("epoch", 1), {}, {"m": route}, GatewayConfig()),
        HeartbeatReply(True, {}),
        model(),
    ]
    install_next_build(tmp_path)
    sent = encode(values, for_any_build=True)
    echo = subprocess.run([tmp_path / "bin/python", "-Ic", ECHO], input=sent, stdout=subprocess.PIPE, check=True)

    build, defaults, returned = pickle.loads(echo.stdout)
    assert (build != BUILD, defaults, returned) == (True, [1, 1, 1], values)
    assert returned[-1].model_fields_set == model().model_fields_set


async def test_an_actor_has_another_build_encode_its_call_again_before_it_reads_it(paths):
    actor, call = Fenced(paths), encode((None, "build", (), {}), for_any_build=True)
    assert await actor.receive("0.9+other", False, b"This cannot be unpickled.") is None
    assert pickle.loads(await actor.receive("0.9+other", True, call)) == BUILD


def test_no_form_of_the_last_release_has_gone_and_no_field_that_either_side_needs_is_missing():
    present = forms()
    for name, released in json.loads(RELEASED_FORMS.read_text()).items():
        assert name in present
        for reader, sender in ((present[name], released), (released, present[name])):
            needed = {field for field in reader.split() if not field.endswith("?")}
            assert needed <= set(sender.replace("?", "").split()), name


if __name__ == "__main__":
    RELEASED_FORMS.write_text(json.dumps(forms(), indent=0) + "\n")
