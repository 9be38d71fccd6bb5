"""Reducers' errors, the one part of a state whose shape depends on the number of devices.

Each device has its own, and only their sum matters. So on another number of devices, the saved ones
are padded with zeros and added up in equal groups.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from dpjax._runtime.mesh import by_rows, using

_DEVICES = re.compile(r"(?<=\[)\d+")


def is_error(keys: Sequence[str]) -> bool:
    return (keys[0], keys[-1]) == ("compression", "error")


def for_any_devices(types: Mapping[str, str], errors: Collection[str]) -> dict[str, str]:
    return {
        name: _DEVICES.sub("devices", t, 1) if name in errors else t for name, t in types.items()
    }


def as_saved(kind: str, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The shape to read a saved error in: padded, so that today's devices can share the reading."""
    saved = int(_DEVICES.findall(kind)[0])
    return like.update(shape=(saved + -saved % len(like), *like.shape[1:]))


def for_mesh(error: jax.Array, mesh: Mesh) -> jax.Array:
    """One error for each device, with the same sum."""
    if len(error) == mesh.size:
        return error
    with using(mesh):
        return _folder(mesh)(error)


@functools.cache
def _folder(mesh: Mesh) -> jax.stages.Wrapped:
    fold = jax.jit(out_shardings=by_rows(mesh))
    return fold(lambda x: jnp.sum(x.reshape(mesh.size, -1, *x.shape[1:]), 1))
