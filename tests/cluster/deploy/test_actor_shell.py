import subprocess
import sys

import ray

from cluster.control.plane.actor import Ledger
from cluster.deploy.actors import _shell_for

WITHOUT_SLOTBOOK = """
import inspect, pickle, sys
sys.modules["cluster"] = sys.modules["serve_app"] = None
actor = pickle.load(sys.stdin.buffer)
print(actor.__name__, *list(inspect.signature(actor.receive).parameters)[:4])
"""


def test_a_process_of_any_build_can_load_the_class_that_ray_has_for_an_actor():
    pickled = ray.cloudpickle.dumps(ray.remote(_shell_for(Ledger)).__ray_metadata__.modified_class)
    loaded = subprocess.run([sys.executable, "-c", WITHOUT_SLOTBOOK], input=pickled, stdout=subprocess.PIPE, check=True)
    assert loaded.stdout.decode().split() == ["Ledger", "self", "sender", "is_for_any_build", "call"]
