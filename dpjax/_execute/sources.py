"""Putting a model's first values on the devices, without any holding more than its shards.

| The values are                    | Each device gets its shard                      |
| --------------------------------- | ----------------------------------------------- |
| The results of a function         | By computing only that part of them             |
| Arrays that are sharded already   | From the devices that have it                   |
| Memory-mapped files               | By reading only that part                       |
| Anything else                     | From process 0, a few leaves at a time          |
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dpjax._core.checks import is_mapped, narrow
from dpjax._core.dtypes import strongly_typed
from dpjax._core.trees import PyTree, describe, listing, map_named, named_leaves
from dpjax._execute.replicate import as_array, digest, from_main
from dpjax._execute.spmd_function import fingerprint
from dpjax._host.exchange import agree
from dpjax._jaxpr.interpret import replaying
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.world import init

_SAMPLES = 256  # How many of a mapped file's numbers the processes compare.


class Source(NamedTuple):
    shapes: PyTree
    terms: dict[str, str]
    """What all processes must agree on."""
    place: Callable[[PyTree, Mesh], PyTree]
    """Makes fresh arrays, with the shardings of which it is given a prefix."""


def source_of(given: PyTree, root: str) -> Source:
    # A callable that JAX can flatten, such as an Equinox module, is a tree of values.
    if callable(given) and jax.tree_util.all_leaves([given]):
        return _function(given, root)
    try:
        tree = map_named(_checked, given, root)
    except TypeError as error:
        if callable(given):
            error.add_note(f"If this is a function that makes {root}, wrap it in a lambda.")
        raise
    shapes = jax.tree.map(_shape_and_dtype, tree)
    return Source(shapes, describe(shapes, root), functools.partial(_place, tree, root))


def _function(make: Callable[[], PyTree], root: str) -> Source:
    traced = jax.jit(lambda: map_named(_result, make(), root)).trace()
    shapes = jax.tree.map(_shape_and_dtype, traced.out_info)
    terms = describe(shapes, root)
    if init().size > 1:
        terms[f"the function for {root}, with its seed"] = fingerprint(traced)

    def place(shardings: PyTree, _: Mesh) -> PyTree:
        # Reuse the trace: a function that draws from NumPy would give other values in a new one.
        def run() -> PyTree:
            return replaying(traced.jaxpr, shapes)()

        return jax.jit(run, out_shardings=shardings)()

    return Source(shapes, terms, place)


def _result(name: str, x: Any) -> jax.Array:
    return strongly_typed(jnp.asarray(_checked(name, x)))


def _checked(name: str, x: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{name} is a shape, with no values. Pass init a function that makes the values: for "
            "NNX, init(lambda: nnx.state(make_model(), nnx.Param)), and with batch statistics also "
            "model_state=lambda: nnx.state(make_model(), nnx.BatchStat)."
        )
    return x if is_mapped(x) else as_array(name, x)


def _shape_and_dtype(x: Any) -> jax.ShapeDtypeStruct:
    dtype = narrow("", np.empty(0, x.dtype)).dtype if isinstance(x, np.ndarray) else x.dtype
    return jax.ShapeDtypeStruct(x.shape, dtype)


def _place(tree: PyTree, root: str, shardings: PyTree, mesh: Mesh) -> PyTree:
    if is_tracing():
        return tree
    leaves = named_leaves(tree, root)
    wanted = named_leaves(jax.tree.broadcast(shardings, tree), root)
    sharded = [name for name in leaves if not wanted[name].is_fully_replicated]
    placed, samples = {}, {}

    def read() -> dict[str, str]:
        for name in sharded:
            if is_mapped(x := leaves[name]):
                placed[name] = _cut(name, x, wanted[name])
                sample = x.flat[np.linspace(0, x.size - 1, _SAMPLES, dtype=int)]
                samples[name] = f"a file with checksum {digest(sample)}"
        return samples

    if sharded:
        agree(read, "Every process must map the same files.")
    for name, x in leaves.items():
        if _is_split(x, mesh):
            placed[name] = _resharded(x, wanted[name])
    rest = {name: as_array(name, x) for name, x in leaves.items() if name not in placed}

    def put(name: str, value: Any) -> jax.Array:
        return _cut(name, np.asarray(value), wanted[name])

    placed |= from_main(rest, mesh, {name: functools.partial(put, name) for name in sharded})
    return jax.tree.structure(tree).unflatten(placed[name] for name in leaves)


def _is_split(x: Any, mesh: Mesh) -> bool:
    is_split = isinstance(x, jax.Array) and not x.is_fully_replicated
    return is_split and not (mesh.is_multi_process and x.is_fully_addressable)


def warn_if_made_whole(params: PyTree, shardings: PyTree, mesh: Mesh) -> None:
    """Warns of given parameters that are sharded, and that `shardings` would replicate."""
    if is_tracing() or mesh.size == 1:
        return
    split = [name for name, x in named_leaves(params, "params").items() if _is_split(x, mesh)]
    wanted = named_leaves(jax.tree.broadcast(shardings, params), "params") if split else {}
    if whole := [name for name in split if wanted[name].is_fully_replicated]:
        warnings.warn(
            f"these arrays are sharded, and every device will store all of them:{listing(whole, 4)}"
            "To keep them sharded, pass shard_params=True.",
            stacklevel=3,
        )


def _cut(name: str, x: np.ndarray, sharding: NamedSharding) -> jax.Array:
    # Copies: on the CPU a device may keep the host's buffer, which donation would overwrite.
    # Each is waited for, so that the host holds one at a time.
    shards = [
        jax.device_put(narrow(name, np.array(x[index], order="C")), device).block_until_ready()
        for device, index in sharding.addressable_devices_indices_map(x.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)


def _resharded(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    with jax.set_mesh(None):
        moved = jax.device_put(x, sharding)
    return jax.jit(jnp.copy, out_shardings=sharding)(moved)
