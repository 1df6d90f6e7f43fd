"""Rules of the source's layout that import-linter cannot state."""

import ast
from collections import Counter

from tests.support.locations import ROOT

SOURCE = [path for package in ("cluster", "serve_app") for path in (ROOT / package).rglob("*.py")]
MODULES = {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in SOURCE}


def test_a_class_name_means_one_thing():
    classes = (node for module in MODULES.values() for node in module.body if isinstance(node, ast.ClassDef))
    uses = Counter(node.name.lstrip("_") for node in classes)
    # Ray's dashboard shows an actor by its class's name, so the subclasses that run on a cluster keep these two.
    assert {name for name, count in uses.items() if count > 1} == {"Ledger", "RuntimeOwner"}


def test_every_module_has_a_docstring():
    assert [path for path, module in MODULES.items() if not ast.get_docstring(module)] == []
