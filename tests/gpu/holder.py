"""Stands in for `vllm serve`: it answers /health, and like vLLM keeps the GPU's memory in a child process."""

import ctypes
import os
import signal
import socketserver
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

SIZE = 1 << 30


def hold():
    if folder := os.environ.get("SIMULATED_MEMORY"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, str(os.getpid())).write_text(str(SIZE))
    else:
        cuda, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        assert cuda.cuInit(0) == cuda.cuDeviceGet(ctypes.byref(device), 0) == 0
        assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == cuda.cuCtxSetCurrent(context) == 0
        assert cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(SIZE)) == 0
    print(os.getpid(), flush=True)
    signal.alarm(600)  # whatever becomes of the test
    signal.pause()


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-length: 0\r\n\r\n")


def serve():
    command, environment = [sys.executable, __file__, "hold"], dict(os.environ)
    if environment.get("ESCAPE"):
        # Unmarked and orphaned, it is as far out of the owner's reach as memory that the driver has leaked.
        command = ["sh", "-c", '"$@" &', "sh", *command]
        del environment["SLOTBOOK_ENGINE_MARK"]
    child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)
    Path(os.environ["HOLDER_PID"]).write_bytes(child.stdout.readline())
    if os.environ.get("NEVER_READY"):
        signal.pause()
    socketserver.UnixStreamServer(sys.argv[sys.argv.index("--uds") + 1], Health).serve_forever()


if __name__ == "__main__":
    hold() if sys.argv[1] == "hold" else serve()
