"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient as two thin factors.

A gradient is seen as a matrix M. One round of power iteration, from the last step's right factor Q,
gives P = orthonormal(Σ M·Q) and then Q = Σ Mᵀ·P, by two small all-reduces. P·Qᵀ stands for the sum.
What that leaves out is added to the next step's gradient, which is called error feedback.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._core.checks import check_count
from dpjax._core.dtypes import accumulation_dtype, is_floating
from dpjax._core.state import ReducerState
from dpjax._core.topology import Link
from dpjax._reducers.all_reduce import all_reduce_leaves
from dpjax._reducers.types import Communicator, Grads, Reducer, States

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


@dataclasses.dataclass(frozen=True)
class PowerSGDReducer(Reducer):
    """The reducer behind `PowerSGD`. Its shared state is the right factor."""

    rank: int

    def accepts(self, leaf: jax.ShapeDtypeStruct) -> bool:
        """Whether the leaf is a float matrix whose factors are at most half its size."""
        is_matrix = leaf.ndim > 1 and leaf.size > 0 and is_floating(leaf)
        return is_matrix and 2 * self.rank * sum(_squarest(leaf)) <= leaf.size

    def init(self, leaf: jax.ShapeDtypeStruct) -> ReducerState:
        shape, dtype = _squarest(leaf), accumulation_dtype(leaf.dtype)
        return ReducerState(jnp.zeros(shape, dtype), _noise((shape[1], self.rank), dtype))

    @jax.named_scope("dpjax_powersgd")
    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        def summed(factors: Grads) -> Grads:
            return all_reduce_leaves(factors, comm, "a factor of grads")

        owed = {p: x.reshape(states[p].error.shape) + states[p].error for p, x in grads.items()}
        left = summed({p: _matmul(x, states[p].shared) for p, x in owed.items()})
        left = {p: jnp.linalg.qr(_unit(x))[0] for p, x in left.items()}
        own = {p: _matmul(left[p].T, x) for p, x in owed.items()}
        right = summed(own)
        # Without the noise, a factor that misses the gradient, as after a zero one, would for ever.
        starts = {p: _unit(x.T) + 1e-4 * _noise(x.T.shape, x.dtype) for p, x in right.items()}
        return (
            {p: _product(left[p], right[p]).reshape(x.shape) for p, x in grads.items()},
            {p: ReducerState(x - _product(left[p], own[p]), starts[p]) for p, x in owed.items()},
        )

    def algorithm(self, link: Link) -> str:
        return f"PowerSGD({self.rank})"


def _squarest(leaf: jax.ShapeDtypeStruct) -> tuple[int, int]:
    """The matrix shape with the smallest factors that splits the leaf between two of its axes."""
    heights = [math.prod(leaf.shape[:axis]) for axis in range(1, leaf.ndim)]
    return min(((n, leaf.size // n) for n in heights), key=sum)


def _noise(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.asarray(np.random.RandomState(0).normal(size=shape), dtype)


def _unit(columns: jax.Array) -> jax.Array:
    largest = abs(columns).max(0)
    return columns / jnp.where(largest > 0, largest, 1)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    if len(right) > _OUTER_RANK:
        return _matmul(left, right)
    # As a sum of outer products it fuses with what reads it, so the matrix is never stored.
    outer = [left[:, i, None] * right[i] for i in range(len(right))]
    return sum(outer[1:], outer[0])
