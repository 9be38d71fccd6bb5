"""Which GPUs this host has, and which of them JAX would use, found without starting JAX."""

import ctypes
import functools
import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping

# For a process of its own, since one that has started CUDA can no longer fork or choose its GPUs.
_ASK_THE_DRIVER = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
    for number in range(count.value):
        cuda.cuDeviceGetPCIBusId(bus := ctypes.create_string_buffer(32), 32, number)
        print(f"GPU {number}: {bus.value.decode()}")
"""


@functools.cache
def installed_gpus() -> list[str]:
    """The GPUs that the driver lists, whether or not JAX can use them."""
    listed = _listed(["nvidia-smi", "-L"]) if shutil.which("nvidia-smi") else []
    # Containers often have the driver's library, and no nvidia-smi.
    return listed or (
        _listed([sys.executable, "-I", "-c", _ASK_THE_DRIVER]) if _has_driver() else []
    )


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _listed(command: list[str]) -> list[str]:
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    except subprocess.TimeoutExpired:
        raise ValueError("the GPU driver does not answer. Check it with nvidia-smi.") from None
    except OSError:
        return []
    return [line for line in done.stdout.splitlines() if line.startswith("GPU ")]


def has_cuda_plugin() -> bool:
    return any("cuda" in e.name for e in importlib.metadata.entry_points(group="jax_plugins"))


def wants_gpus(env: Mapping[str, str]) -> bool:
    """Whether JAX may use GPUs.

    It may not if the user has asked for another platform, or has hidden all GPUs.
    """
    platforms = env.get("JAX_PLATFORMS") or env.get("JAX_PLATFORM_NAME") or "cuda"
    return platforms.split(",")[0].strip() in ("cuda", "gpu") and _visible(env) != 0


def usable_ids(env: Mapping[str, str]) -> list[int]:
    """The GPUs that this process may take, as JAX numbers them."""
    if not (wants_gpus(env) and has_cuda_plugin() and installed_gpus()):
        return []
    ids = list(range(_visible(env) or len(installed_gpus())))
    # JAX has an option of this name, but does not read it from the environment.
    chosen = parse_ids(env, "JAX_CUDA_VISIBLE_DEVICES") or ids
    if not set(chosen) <= set(ids):
        raise ValueError(f"JAX_CUDA_VISIBLE_DEVICES names the GPUs {chosen}. Choose from {ids}.")
    return chosen


def parse_ids(env: Mapping[str, str], name: str) -> list[int]:
    """The GPU numbers in variable `name`. The list is empty if it is unset or "all"."""
    words = env.get(name, "").replace(",", " ").split()
    if words != ["all"] and not all(map(str.isdecimal, words)):
        raise ValueError(f"{name} is {env[name]!r}. Set it to numbers of GPUs, such as 0,1.")
    return list(dict.fromkeys(int(word) for word in words if word != "all"))


def _visible(env: Mapping[str, str]) -> int | None:
    """How many GPUs CUDA_VISIBLE_DEVICES names, if it is set."""
    if "CUDA_VISIBLE_DEVICES" not in env:
        return None
    names = [name.strip() for name in env["CUDA_VISIBLE_DEVICES"].split(",")]
    # CUDA stops reading the list at the first invalid entry.
    is_valid = [name.isdecimal() or name.startswith(("GPU-", "MIG-")) for name in names]
    return [*is_valid, False].index(False)
