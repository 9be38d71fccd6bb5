"""Checks of arguments that many public functions share."""

import mmap
from typing import Any

import jax
import numpy as np

from dpjax._core.dtypes import is_inexact, is_numeric

MOST_ROWS = 10**8
MOST_EPOCHS = 2**63  # `sys.maxsize` stands for no end.
MOST_MICRO_BATCHES = 10**5


def check_count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name}={value!r} is not valid. Pass an integer of at least {least}.")
    if most is not None and value > most:
        raise ValueError(f"{name}={value} is above the limit of {most:,}. Pass a smaller number.")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name}={value!r} is not valid. Pass True or False.")
    return bool(value)


def check_global_batch(value: Any) -> bool:
    return value is None or check_flag("global_batch", value)


def is_mapped(x: Any) -> bool:
    """Whether `x` is an array in a memory-mapped file, which may be too large to read whole."""
    while isinstance(x, np.ndarray):
        x = x.base
    return isinstance(x.obj if isinstance(x, memoryview) else x, mmap.mmap)


def narrow(name: str, x: np.ndarray) -> np.ndarray:
    """`x` in the dtype that JAX will hold it in. `device_put` would wrap large values silently."""
    if not is_numeric(x.dtype):
        raise TypeError(
            f"{name} has dtype {x.dtype}, which a device cannot hold. "
            "Encode it as numbers, or leave it out."
        )
    dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
    if dtype == x.dtype:
        return x
    with np.errstate(over="ignore"):
        small = x.astype(dtype)
    lost = np.isinf(small) & np.isfinite(x) if is_inexact(x) else small != x
    if lost.any():
        raise ValueError(
            f"{name} holds the {x.dtype} value {x[lost].flat[0]}, which {dtype} would truncate. "
            "Bring the values into range, or set JAX_ENABLE_X64=1."
        )
    return small
