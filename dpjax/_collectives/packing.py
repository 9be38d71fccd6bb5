"""Packs the rows of several leaves side by side, so that one collective moves them all.

Leaves are bitcast to unsigned integers, *words*, so that dtypes of one width can share an array,
and so that adding zeros in a `psum` changes no bit, not even of a NaN or a negative zero.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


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
    """One matrix for each width of dtype."""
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
