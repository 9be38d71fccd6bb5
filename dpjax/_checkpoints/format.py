"""What a checkpoint holds.

Format 2: the Orbax item `state` is nested dicts of arrays, keyed by the text of each pytree key.
Random keys are stored as their data, and empty arrays not at all. The JSON item `manifest` is
`{"format": 2, "leaves": {name: [type, checksum]}}`, with names such as "params/dense/kernel".
Sharded arrays are stored whole, in their own shapes. A reducer's state is under its
parameter's keys, as in "compression/dense/kernel/error", with one error for each device that saved.

Format 1 differs only in PowerSGD's state: "compression/errors/3" and "compression/bases/3", by the
parameter's position.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from dpjax._core.dtypes import is_key
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, by_path
from dpjax._loss.traces import overwritten
from dpjax._runtime.mesh import replicated

FORMAT = 2
Keys = tuple[str, ...]


def flatten(state: PyTree) -> dict[Keys, jax.Array]:
    def text(key: Any) -> str:
        return jax.tree_util.keystr((key,), simple=True)

    found = jax.tree.leaves_with_path(state)
    leaves = {tuple(map(text, path)): x for path, x in found}
    if any(len({separator.join(keys) for keys in leaves}) < len(found) for separator in "./"):
        raise ValueError(
            "two leaves of the state would be stored under one name, as {'a.b': x} and "
            "{'a': {'b': y}} would. Rename one."
        )
    return leaves


def keys_on_disk(state: TrainState, version: int) -> dict[Keys, Keys]:
    """Where a checkpoint of format `version` has each leaf of `state`."""
    found = {keys: keys for keys in flatten(state)}
    for position, keys in enumerate(flatten(state.params) if version == 1 else ()):
        for new, old in (("error", "errors"), ("shared", "bases")):
            if ("compression", *keys, new) in found:
                found["compression", *keys, new] = "compression", old, str(position)
    return found


def retired(params: PyTree, header: Mapping[str, Any], mesh: Mesh) -> dict[Keys, Any]:
    """The shapes of PowerSGD's state for FP8 scales, which format 1 may hold and no step has."""
    paths, shapes = list(by_path(params)), dict[Keys, Any]()
    for path in overwritten(params) if header["format"] == 1 else ():
        for keys in (("compression", old, str(paths.index(path))) for old in ("errors", "bases")):
            if entry := header["leaves"].get("/".join(keys)):
                dtype, _, shape = entry[0].partition("[")
                dims = json.loads("[" + shape)
                shapes[keys] = jax.ShapeDtypeStruct(dims, dtype, sharding=replicated(mesh))
    return shapes


def types(leaves: Mapping[Keys, Any]) -> dict[str, str]:
    return {"/".join(keys): f"{x.dtype}{list(x.shape)}" for keys, x in leaves.items()}


def stored(leaves: Mapping[Keys, jax.Array]) -> dict[Keys, jax.Array]:
    return {k: jax.random.key_data(x) if is_key(x) else x for k, x in leaves.items() if x.size}


def nest(leaves: Mapping[Keys, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, last), x in leaves.items():
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = x
    return tree


def rebuild(like: PyTree, arrays: Mapping[Keys, jax.Array]) -> PyTree:
    def one(keys: Keys, x: jax.Array) -> jax.Array:
        if keys in arrays and is_key(x):
            return jax.random.wrap_key_data(arrays[keys], impl=jax.random.key_impl(x))
        return arrays.get(keys, x)

    return jax.tree.structure(like).unflatten(one(*item) for item in flatten(like).items())


def checksums(arrays: Mapping[Keys, jax.Array]) -> dict[str, int]:
    """Sums that a changed bit alters, and that do not depend on how an array is split."""
    sums = jax.device_get(_checksums(list(arrays.values())))
    return {"/".join(keys): int(total) for keys, total in zip(arrays, sums, strict=True)}


@jax.jit
def _checksums(arrays: list[jax.Array]) -> jax.Array:
    def one(x: jax.Array) -> jax.Array:
        x = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
        x = x.astype(jnp.uint8) if x.dtype == bool else x
        if jax.dtypes.itemsize_bits(x.dtype) < 8:  # Such as int4, which float32 holds exactly.
            x = x.astype(jnp.float32)
        words = lax.bitcast_convert_type(x, f"uint{min(32, 8 * x.dtype.itemsize)}")
        # Each word's place in the flattened array. Flattening would gather one that is sharded.
        places = jnp.zeros((), jnp.uint32)
        for dim, length in enumerate(words.shape):
            places = places * length + lax.broadcasted_iota(jnp.uint32, words.shape, dim)
        # Odd weights, so that a change in any one word changes the sum.
        return (words * (2 * places + 1)).sum(dtype=jnp.uint32)

    return jnp.stack([one(x) for x in arrays])
