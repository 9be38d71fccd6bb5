"""PowerSGD's errors, the one part of a state whose shape depends on the number of devices."""

import functools
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from dpjax._world.mesh import by_rows, using

_ERRORS = "compression/errors/"
_DEVICES = re.compile(r"(?<=\[)\d+")


def is_error(name: str) -> bool:
    return name.startswith(_ERRORS)


def for_any_devices(types: Mapping[str, str]) -> dict[str, str]:
    return {
        name: _DEVICES.sub("devices", t, 1) if is_error(name) else t for name, t in types.items()
    }


def saved_shape(kind: str, like: jax.Array) -> tuple[int, ...]:
    """The shape to read a saved error in: padded, so that today's devices can share the reading."""
    saved = int(_DEVICES.findall(kind)[0])
    return saved + -saved % len(like), *like.shape[1:]


def for_mesh(error: jax.Array, mesh: Mesh) -> jax.Array:
    """One error for each device, with the same sum."""
    if len(error) == mesh.size:
        return error
    with using(mesh):
        return _folder(mesh)(error)


@functools.cache
def _folder(mesh: Mesh) -> jax.stages.Wrapped:
    return jax.jit(
        lambda x: jnp.sum(x.reshape(mesh.size, -1, *x.shape[1:]), 1), out_shardings=by_rows(mesh)
    )
