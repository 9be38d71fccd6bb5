"""Checking values from the host, and putting equal copies of them on every device."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dpjax import host
from dpjax._collectives.shards import unpadded
from dpjax._core.agreement import checksum
from dpjax._core.checks import narrow
from dpjax._core.dtypes import is_inexact, is_key
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, listing, map_named, named_leaves
from dpjax._host.exchange import agree
from dpjax._host.objects import to_host
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.mesh import data_mesh, replicated
from dpjax._runtime.world import init


def as_array(name: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    if not isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        raise TypeError(
            f"{name} is a {type(leaf).__name__}, not an array. Split the model first: "
            "dpjax.nnx.split for NNX, or equinox.partition(model, equinox.is_inexact_array)."
        )
    return narrow(name, np.asarray(leaf))


def check_trainable(params: PyTree) -> None:
    named = named_leaves(params, "params")
    if not named:
        raise ValueError("params holds no arrays. Pass the parameters to train.")
    if wrong := [f"{name}: {x.dtype}" for name, x in named.items() if not is_inexact(x)]:
        raise TypeError(
            f"these parameters are not floating-point, so they have no gradient:{listing(wrong)}"
            "Convert them to floats, or pass them through model_state."
        )


def digest(x: Any) -> str:
    return checksum(to_host(x).tobytes())


def replicate(x: Any, mesh: Mesh) -> jax.Array:
    """A fresh copy of this process's `x` on each of its devices. All processes hold the same."""
    if is_key(x):
        data = replicate(to_host(x), mesh)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    value = np.asarray(x)
    # One copy each: on the CPU a device may keep the host's buffer, which donation would overwrite.
    copies = [jax.device_put(value.copy(), device) for device in mesh.local_devices]
    return jax.make_array_from_single_device_arrays(value.shape, replicated(mesh), copies)


def from_main(tree: PyTree, mesh: Mesh) -> PyTree:
    """Process 0's values on every device, sent a few leaves at a time to bound host memory."""
    leaves, structure = jax.tree.flatten(tree)
    groups = np.cumsum([x.nbytes for x in leaves]) >> 26
    placed = []
    for group in np.unique(groups):
        own = [leaves[i] for i in np.flatnonzero(groups == group)]
        values = host.broadcast_object(own) if init().size > 1 else own
        for x, value in zip(own, values, strict=True):
            if is_key(x) and not is_key(value):
                value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(x))
            placed.append(replicate(value, mesh))
    return structure.unflatten(placed)


def on_mesh(mesh: Mesh, keep_split: bool = False, **trees: PyTree) -> dict[str, PyTree]:
    """`trees`, replicated. Values that each process made for itself must be the same on all.

    With `keep_split`, arrays that are split over `mesh` stay so.
    """
    sharding = replicated(mesh)
    digests = {}

    def one(name: str, leaf: Any) -> Any:
        x = as_array(name, leaf)
        if is_tracing() or getattr(x, "sharding", None) == sharding:
            return x
        if keep_split and getattr(getattr(x, "sharding", None), "mesh", None) == mesh:
            return x
        if init().size == 1 or not getattr(x, "is_fully_addressable", True):
            return jax.device_put(x, sharding)
        digests[name] = f"values with checksum {digest(x)}"
        return replicate(x, mesh)

    trees = trees if keep_split else unpadded(trees, mesh)
    placed = {root: map_named(one, tree, root) for root, tree in trees.items()}
    if digests:
        advice = "Use the same seed on every process, or dpjax.host.broadcast_object."
        agree(lambda: digests, advice)
    return placed


def mesh_of(state: TrainState) -> Mesh:
    return data_mesh(getattr(getattr(state.step, "sharding", None), "mesh", None))


def placed_extra(mesh: Mesh, extra: PyTree) -> PyTree:
    refuse_donated(extra, "extra")
    return on_mesh(mesh, extra=extra)["extra"]


def refuse_donated(state: PyTree, root: str = "state") -> None:
    for name, x in named_leaves(state, root).items():
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
            raise RuntimeError(
                f"{name} was donated to an earlier step, which reused its memory. Go on from the "
                "state that step returned, `state, metrics = step(state, batch)`, or build the "
                "step with donate=False."
            ) from None
