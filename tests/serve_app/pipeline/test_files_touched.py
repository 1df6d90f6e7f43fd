"""A reader must be able to follow one chat request, so the number of files that it passes through is bounded.

Run this file with `pytest -s` to list those files and their functions.
"""

import sys
from collections import defaultdict
from contextvars import ContextVar
from inspect import CO_NEWLOCALS
from pathlib import Path
from uuid import uuid4

from serve_app.api.app import App
from tests.support.builders import gpu, model
from tests.support.locations import ROOT
from tests.support.standalone import Standalone
from tests.support.waiting import until

MOST_FILES = 30
PRICES = {"input_mtok": "1", "output_mtok": "2"}


class CallRecorder:
    """Records the functions that run for a request: in its task, and in the tasks and callbacks that it starts.

    Those inherit the request's context variables, which the gateway's loops and the ledger do not.
    """

    def __init__(self, monkeypatch):
        self.requests = []
        self._calls = ContextVar("calls", default=None)
        serve = App.__call__

        async def serve_and_record(app, scope, receive, send):
            self._calls.set(calls := set())
            sys.setprofile(self._record)  # This applies to the gateway's thread only.
            try:
                await serve(app, scope, receive, send)
            finally:
                sys.setprofile(None)
                self.requests.append(calls)

        monkeypatch.setattr(App, "__call__", serve_and_record)

    def _record(self, frame, event, _):
        if event == "call" and (calls := self._calls.get()) is not None:
            calls.add(frame.f_code)


def functions_by_file(calls):
    """Keeps Slotbook's own files, and counts lambdas and comprehensions as parts of the function around them."""
    functions = defaultdict(set)
    for code in calls:
        path = Path(code.co_filename)
        if code.co_flags & CO_NEWLOCALS and any(path.is_relative_to(ROOT / name) for name in ("cluster", "serve_app")):
            names = functions[str(path.relative_to(ROOT))]
            if not code.co_name.startswith("<"):
                names.add(code.co_qualname)
    return functions


def test_a_warm_streamed_chat_of_a_prepaid_tenant_touches_at_most_thirty_files(paths, monkeypatch):
    def chat():
        tenant.http.headers["x-request-id"] = str(uuid4())  # Serve's proxy gives every request one.
        assert tenant.chat("m", stream=True).raise_for_status().text.endswith("[DONE]\n\n")

    with Standalone(paths, [gpu("gpu-0")], models=[model(prices=PRICES, min_replicas=1)]) as server:
        tenant = server.tenant(credit="10")
        chat()
        until(lambda: server.engines("m")[0]["profile"])  # Slotbook's own measurements have then left the engine.
        chat()
        recorder = CallRecorder(monkeypatch)
        chat()
        functions = functions_by_file(until(lambda: recorder.requests)[0])

    listing = "".join(f"\n{path}: {', '.join(sorted(names))}" for path, names in sorted(functions.items()))
    print(f"{listing}\n{len(functions)} files, {sum(map(len, functions.values()))} functions")
    assert "serve_app/pipeline/run.py" in functions
    assert len(functions) <= MOST_FILES
