"""Packing several leaves together, so that one collective moves them all.

Rows are bitcast to unsigned integers, *words*, so that dtypes of one width can share an array,
and so that adding zeros in a `psum` changes no bit, not even of a NaN or a negative zero.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# In elements. Updating a smaller leaf takes a GPU little more than a kernel's launch.
_SMALL_LEAF = 1 << 18


def _word(x: Any) -> Any:
    return x.dtype if jnp.iscomplexobj(x) else jnp.dtype(f"uint{8 * x.dtype.itemsize}")


def _groups(leaves: Sequence[Any]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for i, x in enumerate(leaves):
        groups[_word(x)].append(i)
    return groups


def _recast(x: jax.Array, dtype: Any) -> jax.Array:
    if x.dtype == dtype or bool in (x.dtype, dtype):
        return x.astype(dtype)
    return lax.bitcast_convert_type(x, dtype)


def bitcast_pack(leaves: Sequence[jax.Array]) -> list[jax.Array]:
    """Packs the leaves' rows into one matrix of words for each width of dtype."""
    flat = [x.reshape(len(x), math.prod(x.shape[1:])) for x in leaves]
    return [
        jnp.concatenate([_recast(flat[i], word) for i in group], axis=1)
        for word, group in _groups(leaves).items()
    ]


def bitcast_unpack(matrices: Sequence[jax.Array], like: Sequence[Any]) -> list[jax.Array]:
    """Undoes `bitcast_pack(like)`, for any number of rows."""
    leaves = list(like)
    for matrix, group in zip(matrices, _groups(like).values(), strict=True):
        columns = lax.split(matrix, [math.prod(like[i].shape[1:]) for i in group], axis=1)
        for i, words in zip(group, columns, strict=True):
            leaves[i] = _recast(words, like[i].dtype).reshape(len(matrix), *like[i].shape[1:])
    return leaves


def split_bucket(flat: jax.Array, sizes: list[int]) -> list[jax.Array]:
    """`lax.split`, in a form that compiles quickly.

    XLA fuses each piece into its leaf's update, and compiles equal kernels only once. A constant
    offset would make every leaf's kernel differ, so those of small, repeated leaves are hidden
    behind a barrier. Large leaves keep theirs, from which XLA knows that loads are aligned.
    """
    starts, repeats = list(itertools.accumulate(sizes, initial=0)), Counter(sizes)
    shared = [i for i, n in enumerate(sizes) if n <= _SMALL_LEAF and repeats[n] > 2]
    if not shared or len(flat) >= 1 << 31:
        return list(lax.split(flat, sizes))
    hidden = lax.optimization_barrier({i: np.int32(starts[i]) for i in shared})
    return [
        lax.dynamic_slice(flat, [hidden[i]], [size], allow_negative_indices=False)
        if i in hidden
        else lax.slice(flat, [starts[i]], [starts[i + 1]])
        for i, size in enumerate(sizes)
    ]
