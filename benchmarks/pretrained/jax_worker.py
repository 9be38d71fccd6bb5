"""Loads a model and exports it, and reads the kernel's counts of memory and of bytes read."""

import time
from pathlib import Path

import dpjax
from benchmarks.harness.jax_job import join  # noqa: F401
from benchmarks.harness.worker import memory


def megabytes_read() -> float:
    """From files and from sockets, whether or not the page cache had the bytes."""
    lines = Path("/proc/self/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["rchar"]) / 1e6


def load_and_export(source: str, target: str) -> dict[str, float]:
    """The figures include importing Orbax, and whatever the allocator does not give back."""
    dpjax.host.barrier()
    resident, read, start = memory(), megabytes_read(), time.perf_counter()
    tensors = dpjax.load_safetensors(source)
    loaded = time.perf_counter()
    figures = {
        "Read while loading, MB": megabytes_read() - read,
        "Peak memory added by loading, MB": memory("VmHWM") - resident,
    }
    dpjax.save_safetensors(target, tensors)
    return figures | {
        "Peak memory added by both, MB": memory("VmHWM") - resident,
        "Loading, s": loaded - start,
        "Exporting, s": time.perf_counter() - loaded,
    }
