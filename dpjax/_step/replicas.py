"""Checking that the processes hold equal copies of what is replicated.

JAX takes that on trust. A learning rate or a model that each process has made for itself is used as
it is, and the replicas then drift apart. Each leaf is compared by a few sums, and floats with a
tolerance, since two GPUs may round one operation differently.
"""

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
from dpjax._runtime.mesh import using

_SAME_VALUES = (
    "Compute such values alike on every process: from one seed, from a step's metrics, or through "
    "dpjax.host.broadcast_object. A learning rate must not depend on the rank."
)
_TOLERANCE = 1e-3
_FIRST_FULL_CHECK, _CHECK_EVERY = 8, 128
_SAMPLED = 16


def check_when_due(state: PyTree, calls: int) -> None:
    """Before a step's call of that number: at 1, 2, 4 and so on, and then at every 128th."""
    if calls % _CHECK_EVERY and calls & (calls - 1):
        return
    if calls >= _FIRST_FULL_CHECK:
        return require_equal(state, "state")
    # So that a short run compiles no check, the first look only at what no step has made.
    own = {name: x for name, x in named_leaves(state, "state").items() if _is_process_local(x)}
    return agree(lambda: {name: f"checksum {digest(x)}" for name, x in own.items()}, _SAME_VALUES)


def _is_process_local(x: object) -> bool:
    return getattr(x, "is_fully_addressable", True)


def require_equal(tree: PyTree, root: str) -> None:
    """Raises on every process if the copies of a leaf differ by more than rounding."""
    named = named_leaves(tree, root)
    with jax.set_mesh(None):
        sums = _sums(list(named.values()))
    own = [np.asarray(shard.data) for shard in sums.addressable_shards]
    copies = np.stack([x for process in host.all_gather_object(own) for x in process])
    limits = np.array(list(map(_tolerance, named.values())))
    with np.errstate(invalid="ignore"):
        is_apart = np.ptp(copies[..., 0], axis=0) > limits * copies[..., 1].max(0)
    is_apart |= np.ptp(np.isfinite(copies[..., 0]).astype(int), axis=0) > 0
    if names := [name for name, apart in zip(named, is_apart, strict=True) if apart]:
        raise ValueError(
            f"these leaves differ between devices that should hold equal copies:{listing(names)}"
            f"{_SAME_VALUES} If they are computed alike, a device may be faulty."
        )


def _tolerance(leaf: object) -> float:
    x = jax.typeof(leaf)
    return max(_TOLERANCE, float(jnp.finfo(x.dtype).eps)) if is_inexact(x) else 0.0


@jax.jit
def _sums(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack(list(map(_projection_and_norm, leaves)))


def _projection_and_norm(x: jax.Array) -> jax.Array:
    """With random signs, a difference changes the sum by about its own norm."""
    x = jax.random.key_data(x) if is_key(x) else x
    places = jnp.zeros(x.shape, jnp.uint32)
    for axis in range(x.ndim):
        places = (places + lax.broadcasted_iota(jnp.uint32, x.shape, axis)) * np.uint32(0x9E3779B1)
    if not is_inexact(x):
        total = (x.astype(jnp.uint32) * (2 * places + 1)).sum(dtype=jnp.uint32)
        return jnp.array([total % np.uint32(2**24 - 3), 0], jnp.float32)  # Exact in float32.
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
        total, negated, norm = lax.pmax(jnp.stack([own[:, 0], -own[:, 0], own[:, 1]]), AXIS)
        is_apart = total + negated > np.array(list(map(_tolerance, leaves)), np.float32) * norm
        text = "the parameters or the optimizer's state differ between processes."
        raise_if(is_apart.any(), f"{text} {_SAME_VALUES}")

    with using(mesh):
        jax.shard_map(compare, mesh=mesh, in_specs=P(), out_specs=None, check_vma=False)(leaves)


def _sample(x: jax.Array) -> jax.Array:
    return x.ravel()[:: max(1, x.size // _SAMPLED)]
