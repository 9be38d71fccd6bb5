"""Checking values from the host, and putting equal copies of them on every device."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dpjax import host
from dpjax._collectives.shards import unpadded
from dpjax._core.agreement import checksum
from dpjax._core.checks import narrow
from dpjax._core.dtypes import is_inexact, is_key, strongly_typed
from dpjax._core.placement import Split, stored_shards
from dpjax._core.state import TrainState
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, listing, map_named, named_leaves
from dpjax._host.exchange import agree
from dpjax._host.objects import to_host
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.mesh import data_mesh, replicated, shardings_of, topology_of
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
            "Convert them to floats, or freeze them: name the others in trainable=, or for NNX in "
            "dpjax.nnx.split(wrt=)."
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


def from_main(
    leaves: Mapping[str, Any], mesh: Mesh, put: Mapping[str, Callable[[Any], jax.Array]]
) -> dict[str, jax.Array]:
    """Process 0's values, sent a few leaves at a time to bound host memory.

    They go on every device, unless `put` has a function for them.
    """
    names, placed = list(leaves), {}
    groups = np.cumsum([x.nbytes for x in leaves.values()], dtype=np.int64) >> 26
    for group in np.unique(groups):
        own = {names[i]: leaves[names[i]] for i in np.flatnonzero(groups == group)}
        values = host.broadcast_object(own) if init().size > 1 else own
        for name, x in own.items():
            value = values[name]
            if is_key(x) and not is_key(value):
                value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(x))
            placed[name] = put[name](value) if name in put else replicate(value, mesh)
    return placed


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
        if keep_split and (isinstance(x, jax.ShapeDtypeStruct) or _is_on(x, mesh)):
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


def _devices_of(x: Any) -> list[Any]:
    mesh = getattr(getattr(x, "sharding", None), "mesh", None)
    return list(mesh.devices.flat) if isinstance(mesh, Mesh) else []


def _is_on(x: Any, mesh: Mesh) -> bool:
    is_ours = getattr(getattr(x, "sharding", None), "mesh", None) == mesh or stored_shards(x)
    return bool(is_ours) and _devices_of(x) == list(mesh.devices.flat)


def keeping_shards(mesh: Mesh, params: PyTree) -> tuple[PyTree, tuple[int | None, ...], int]:
    """`params` on `mesh`, the axis that each leaf stays sharded along, and the number of shards."""
    params = unpadded(params, mesh)
    leaves, structure = jax.tree.flatten(params)
    cuts = [stored_shards(x) if _is_on(x, mesh) else None for x in leaves]
    shards = max((cut[1] for cut in cuts if cut), default=1)
    dims = tuple(cut[0] if cut and cut[1] == shards else None for cut in cuts)
    rest = structure.unflatten(
        x if dim is None else None for x, dim in zip(leaves, dims, strict=True)
    )
    placed = iter(jax.tree.leaves(on_mesh(mesh, params=rest)))
    sharded = topology_of(mesh, shards)

    def one(x: Any, dim: int | None) -> Any:
        if dim is None:
            return next(placed)
        return jax.device_put(x, shardings_of(mesh, Split(dim).spec(sharded)))

    return structure.unflatten(map(one, leaves, dims)), dims, shards


def mesh_of(state: TrainState) -> Mesh:
    """The mesh of the state's `step` array.

    Bare parameters go on all of the job's devices, unless they are sharded.
    """
    if state.step is None and (
        sharded := list(filter(stored_shards, jax.tree.leaves(state.params)))
    ):
        return data_mesh(Mesh(np.array(_devices_of(sharded[0])), (AXIS,)))
    return data_mesh(getattr(getattr(state.step, "sharding", None), "mesh", None))


def placed_extra(mesh: Mesh, extra: PyTree) -> PyTree:
    refuse_donated(extra, "extra")
    return jax.tree.map(strongly_typed, on_mesh(mesh, extra=extra)["extra"])


def refuse_donated(state: PyTree, root: str = "state") -> None:
    for name, x in named_leaves(state, root).items():
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
            raise RuntimeError(
                f"{name} was donated to an earlier step, which reused its memory. Go on from the "
                "state that step returned, `state, metrics = step(state, batch)`, or build the "
                "step with donate=False."
            ) from None
