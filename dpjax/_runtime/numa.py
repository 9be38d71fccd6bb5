"""Keeping a worker on the cores next to its GPUs, so that its batches take the shortest way."""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

_PCI = Path("/sys/bus/pci/devices")
_THREADS = Path("/proc/self/task")


def bind_to(gpus: Sequence[int]) -> None:
    """Binds this process to the NUMA nodes of `gpus`, as JAX numbers them, if those are known."""
    with contextlib.suppress(OSError, ValueError):
        near = {core for gpu in gpus for core in _cores_near(gpu)}
        own = near and near & os.sched_getaffinity(0)
        # With fewer, a scheduler has chosen the cores, and taking some away would starve loaders.
        if own and 2 * len(own) >= len(near):
            for thread in _THREADS.iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), own)


def _cores_near(gpu: int) -> list[int]:
    """The cores of a GPU's NUMA node.

    Linux lists all cores for a device whose node it does not know.
    """
    ranges = (_PCI / _bus_id(gpu) / "local_cpulist").read_text().split(",")
    ends = [[int(end) for end in text.split("-")] for text in ranges]
    return [core for pair in ends for core in range(pair[0], pair[-1] + 1)]


def _bus_id(gpu: int) -> str:
    """A GPU's PCI address.

    It comes from the driver, since CUDA may number the GPUs in another order than nvidia-smi.
    """
    cuda = ctypes.CDLL("libcuda.so.1")
    bus = ctypes.create_string_buffer(32)
    if cuda.cuInit(0) or cuda.cuDeviceGetPCIBusId(bus, len(bus), gpu):
        raise OSError("the driver does not know this GPU")
    return bus.value.decode().lower()
