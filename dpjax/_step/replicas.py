"""Checking that the processes hold equal copies of what is replicated.

JAX takes that on trust. A learning rate or a model that each process has made for itself is used as
it is, and the replicas then drift apart. Each leaf is compared by a few sums, and floats with a
tolerance, since two GPUs may round one operation differently.
"""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax import host
from dpjax._collectives.guard import raise_if
from dpjax._core.dtypes import is_inexact, is_key
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, listing, named_leaves
from dpjax._execute.replicate import digest
from dpjax._host.exchange import agree
from dpjax._host.objects import to_host
from dpjax._runtime import activity
from dpjax._runtime.mesh import using

_SAME_VALUES = (
    "Compute such values alike on every process: from one seed, from a step's metrics, or through "
    "dpjax.host.broadcast_object. A learning rate must not depend on the rank."
)
_TOLERANCE = 1e-3
_FIRST_COMPARISON, _CHECK_EVERY = 8, 128
_MOST_LEAVES = 64  # Per check, since reading hundreds takes as long as a small model's step.
_SMALL = 1 << 14  # A leaf of up to so many elements is summed on the host, which compiles nothing.
_SAMPLED = 16
_EXACT_IN_FLOAT32 = 2**24 - 3

Sums = list[tuple[float, float]]
"""A leaf's projection and norm, on one or all of this process's devices."""


def check_when_due(state: PyTree, calls: int) -> None:
    """Compares the replicas, if the step's call of that number is due a check.

    Calls 1, 2, 4 and so on are, and then every 128th.
    """
    if calls % _CHECK_EVERY and calls & (calls - 1):
        return
    activity.entered["step #check"] += 1  # So that a rank which stays away has missed a step.
    leaves = jax.tree.leaves(state)
    if calls < _FIRST_COMPARISON:
        # Replicas need some steps to drift apart, so these look only at what no step has made.
        named = named_leaves(state, "state") if any(map(_is_process_local, leaves)) else {}
        own = {name: x for name, x in named.items() if _is_process_local(x)}
        return agree(lambda: {k: f"checksum {digest(x)}" for k, x in own.items()}, _SAME_VALUES)
    stride = -(-len(leaves) // _MOST_LEAVES)
    # Each check takes the next share of the leaves, and after the last share the next device.
    number = min(calls, _CHECK_EVERY - 1).bit_length() + calls // _CHECK_EVERY
    device, first = divmod(number, stride)
    share = slice(first, None, stride)
    if apart := _apart(leaves[share], functools.partial(_cheapest_sums, device)):
        names = list(named_leaves(state, "state"))[share]
        raise _unequal([names[i] for i in apart])


def _is_process_local(x: object) -> bool:
    return getattr(x, "is_fully_addressable", True)


def require_equal(leaf: jax.Array, name: str) -> None:
    """Raises on every process if any two copies of `leaf` differ by more than rounding."""
    if _apart([leaf], _sums_on_devices):
        raise _unequal([name])


def _unequal(names: list[str]) -> ValueError:
    return ValueError(
        f"these leaves differ between devices that should hold equal copies:{listing(names)}"
        f"{_SAME_VALUES} If they are computed alike, a device may be faulty."
    )


@np.errstate(invalid="ignore", over="ignore")
def _apart(leaves: list[Any], summed: Callable[[Any], Sums]) -> list[int]:
    """The indices of the leaves whose sums differ within this process or from another's."""
    sums = list(map(summed, leaves))
    own = np.empty((max(map(len, sums)), len(leaves), 2), np.float32)
    for i, of_leaf in enumerate(sums):
        own[:, i] = of_leaf
    copies = np.concatenate(host.all_gather_object(own))
    # The norms count too, since the signs may cancel a difference that is the same everywhere.
    gaps, is_finite = np.ptp(copies, axis=0).max(1), np.isfinite(copies).all(2)
    is_broken, norms = is_finite.any(0) & ~is_finite.all(0), copies[..., 1]
    return [
        i
        for i in np.flatnonzero(is_broken | (gaps > 0)).tolist()
        if is_broken[i] or gaps[i] > _tolerance(leaves[i]) * norms[:, i].max()
    ]


def _tolerance(leaf: object) -> float:
    x = jax.typeof(leaf)
    return max(_TOLERANCE, float(jnp.finfo(x.dtype).eps)) if is_inexact(x) else 0.0


def _cheapest_sums(device: int, leaf: Any) -> Sums:
    """A leaf's `Sums`. Of a small leaf, only the copy on one of this process's devices is read."""
    if np.size(leaf) > _SMALL or not getattr(leaf, "is_fully_replicated", True):
        return _sums_on_devices(leaf)
    if isinstance(leaf, jax.Array):
        leaf = leaf.addressable_data(device % len(leaf.sharding.addressable_devices))
    value = to_host(leaf)
    if value.dtype.kind in "biu":
        return [(zlib.crc32(value.tobytes()) % _EXACT_IN_FLOAT32, 0)]
    x = value.real.astype(np.float64).ravel()
    return [(x @ _signs()[: x.size], math.sqrt(x @ x))]


@functools.cache
def _signs() -> np.ndarray:
    return np.random.RandomState(0).choice([-1.0, 1.0], _SMALL)


def _sums_on_devices(leaf: Any) -> Sums:
    """A leaf's `Sums` on each of this process's devices.

    It takes one leaf at a time, so that leaves of one shape share a program.
    """
    with jax.set_mesh(None):
        sums = _projection_and_norm(leaf)
    return [shard.data.tolist() for shard in sums.addressable_shards]


@jax.jit
def _projection_and_norm(x: jax.Array) -> jax.Array:
    """The sum of `x` with random signs, and its norm.

    Integers get a checksum and zero. With random signs, a difference changes the sum by about its
    own norm.
    """
    x = jax.random.key_data(x) if is_key(x) else x
    places = jnp.zeros(x.shape, jnp.uint32)
    for axis in range(x.ndim):
        places = (places + lax.broadcasted_iota(jnp.uint32, x.shape, axis)) * np.uint32(0x9E3779B1)
    if not is_inexact(x):
        total = (x.astype(jnp.uint32) * (2 * places + 1)).sum(dtype=jnp.uint32)
        return jnp.array([total % np.uint32(_EXACT_IN_FLOAT32), 0], jnp.float32)
    x = x.real.astype(jnp.float32)
    return jnp.stack([jnp.where(places >> 31, -x, x).sum(), jnp.sqrt((x * x).sum())])


def check_in_program(tree: PyTree, specs: PyTree, mesh: Mesh) -> None:
    """Inside the user's `jit`, where no Python runs between steps, compares a few elements.

    `specs` is a prefix of `tree`. The check costs one small collective.
    """
    pairs = zip(
        jax.tree.leaves(tree), jax.tree.leaves(jax.tree.broadcast(specs, tree)), strict=True
    )
    leaves = [x for x, spec in pairs if spec == P() and is_inexact(jax.typeof(x)) and jnp.size(x)]
    if not leaves:
        return

    def compare(leaves: list[jax.Array]) -> None:
        own = jnp.stack([_projection_and_norm(_sample(x)) for x in leaves])
        most, negated = lax.pmax(jnp.stack([own, -own]), AXIS)
        limits = np.array(list(map(_tolerance, leaves)), np.float32) * most[:, 1]
        is_apart = (most + negated).max(1) > limits
        text = "the parameters or the optimizer's state differ between processes."
        raise_if(is_apart.any(), f"{text} {_SAME_VALUES}")

    with using(mesh):
        jax.shard_map(compare, mesh=mesh, in_specs=P(), out_specs=None, check_vma=False)(leaves)


def _sample(x: jax.Array) -> jax.Array:
    return x.ravel()[:: max(1, x.size // _SAMPLED)]
