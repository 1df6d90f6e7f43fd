"""A process that holds some of a GPU's memory until its input is closed. It needs the driver, but no CUDA toolkit."""

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

from cluster.devices.simulated import take_memory

HELD_BYTES = 1 << 30


def cuda_memory() -> Iterator[None]:
    """Yields once the memory is taken on the first visible GPU, and then in turn once it is freed and taken again."""
    cuda, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()

    def call(function: str, *arguments: object) -> None:
        if code := getattr(cuda, function)(*arguments):
            raise OSError(f"{function} failed with CUDA's error {code}.")

    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    while True:
        call("cuMemAlloc_v2", ctypes.byref(pointer := ctypes.c_uint64()), ctypes.c_size_t(HELD_BYTES))
        yield
        call("cuMemFree_v2", pointer)
        yield


if __name__ == "__main__":  # A simulated GPU is named by its folder.
    take_memory(Path(sys.argv[1]), HELD_BYTES) if sys.argv[1:] else next(cuda_memory())
    print("held", flush=True)
    sys.stdin.read()
