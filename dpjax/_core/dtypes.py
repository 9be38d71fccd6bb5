"""Kinds of dtype, and the dtype that sums are taken in."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_key(x: Any) -> bool:
    is_jax = isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    return is_jax and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_inexact(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, np.inexact)


def is_floating(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, np.floating)


def is_numeric(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, np.number) or dtype == np.bool_


def accumulation_dtype(dtype: Any) -> np.dtype:
    """The dtype that sums of `dtype` are taken in.

    Floats get at least 32 bits: bfloat16 stops counting at 256, and float16 at 2,048.
    """
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return np.dtype(np.int32) if dtype == np.bool_ else dtype


def accumulation_bytes(x: Any) -> int:
    return math.prod(x.shape) * accumulation_dtype(x.dtype).itemsize


def loses_precision(new: Any, old: Any) -> bool:
    """Whether `old` is a float of under 32 bits, and `new` a wider one that it would round."""
    floats = is_floating(new) and is_floating(old) and not getattr(new, "weak_type", False)
    return floats and old.dtype.itemsize < min(4, new.dtype.itemsize)


def strongly_typed(x: Any) -> Any:
    """`x` with a strong type.

    A weakly typed array, as from a Python number, would compile a program of its own.
    """
    return x.astype(x.dtype) if isinstance(x, jax.Array) and jax.typeof(x).weak_type else x
