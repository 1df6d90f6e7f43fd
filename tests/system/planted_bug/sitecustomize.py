"""Plants a bug that stops a gateway's reports to the ledger.

Python runs this file in every process that has its folder on PYTHONPATH. A process gets the bug once a file that is
named after its id appears in the folder $PLANT_BUG_IN.
"""

import os
import threading
import time
from pathlib import Path


def plant():
    while not Path(os.environ["PLANT_BUG_IN"], str(os.getpid())).exists():
        time.sleep(0.5)
    import asyncio

    from serve_app.routing.dispatcher import Dispatcher

    def stop(*_):
        raise asyncio.CancelledError

    assert Dispatcher.loads
    Dispatcher.loads = stop


threading.Thread(target=plant, daemon=True).start()
