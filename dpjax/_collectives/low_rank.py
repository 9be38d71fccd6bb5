"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): gradients sent as two thin factors."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._checks import check_count
from dpjax._collectives.plan import wide

Arrays = dict[str, jax.Array]
"""By the position of a leaf among the parameters."""

_OUTER_RANK = 8


@dataclasses.dataclass(frozen=True)
class PowerSGD:
    """Sends each large gradient as a matrix of low rank, and what that leaves out in later steps.

    Pass it as `compression`. Each device keeps one more copy of the compressed parameters.

    Attributes:
        rank: The rank of each matrix. A higher one is more exact, and sends more.

    Example:
        >>> init, step = dpjax.make_train_step(
        ...     lambda w, x: (x @ w).sum(1), optax.sgd(1.0), compression=dpjax.PowerSGD(1)
        ... )
        >>> state, _ = step(init(jnp.zeros((16, 16))), np.ones((4, 16)))
        >>> bool(np.allclose(state.params, -1))  # A gradient of rank 1 arrives whole.
        True
    """

    rank: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", check_count("rank", self.rank))


class Memory(NamedTuple):
    """What PowerSGD carries from step to step."""

    errors: Arrays
    """What each device has yet to send, along the first axis. Only their sum affects results."""
    bases: Arrays
    """The last right factors, where the next power iteration starts."""


def first_memory(leaves: Mapping[int, Any], rank: int, devices: int) -> Memory:
    """For the leaves whose factors are at most half their size."""
    memory = Memory({}, {})
    for position, x in leaves.items():
        if x.ndim < 2 or not x.size or not jnp.issubdtype(x.dtype, jnp.floating):
            continue
        heights = [math.prod(x.shape[:axis]) for axis in range(1, x.ndim)]
        n = min(heights, key=lambda n: n + x.size // n)  # The squarest matrix.
        m = x.size // n
        if 2 * rank * (n + m) <= x.size:
            memory.errors[str(position)] = jnp.zeros((devices, n, m), wide(x.dtype))
            memory.bases[str(position)] = _noise(m, rank, wide(x.dtype))
    return memory


def approximate(
    terms: Arrays, memory: Memory, total: Callable[[Arrays], Arrays]
) -> tuple[Arrays, Memory]:
    """Nearly the sums of `terms` over devices, by two calls of `total`, and the next memory."""
    owed = {k: terms[k].reshape(e.shape[1:]) + e[0] for k, e in memory.errors.items()}
    left = total({k: _times(x, memory.bases[k]) for k, x in owed.items()})
    left = {k: jnp.linalg.qr(_unit(x))[0] for k, x in left.items()}
    own = {k: _times(left[k].T, x) for k, x in owed.items()}
    right = total(own)
    sums = {k: _product(left[k], right[k]).reshape(terms[k].shape) for k in owed}
    errors = {k: (x - _product(left[k], own[k]))[None] for k, x in owed.items()}
    # Without the noise, a basis that misses the gradient, as after a zero one, would for ever.
    bases = {k: _unit(x.T) + 1e-4 * _noise(x.shape[1], len(x), x.dtype) for k, x in right.items()}
    return sums, Memory(errors, bases)


def _noise(rows: int, rank: int, dtype: Any) -> jax.Array:
    return jnp.asarray(np.random.RandomState(0).normal(size=(rows, rank)), dtype)


def _unit(columns: jax.Array) -> jax.Array:
    largest = abs(columns).max(0)
    return columns / jnp.where(largest > 0, largest, 1)


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    if len(right) > _OUTER_RANK:
        return _times(left, right)
    # Written out, it fuses with what reads it, and the matrix is never stored.
    outer = [left[:, i, None] * right[i] for i in range(len(right))]
    return sum(outer[1:], outer[0])
