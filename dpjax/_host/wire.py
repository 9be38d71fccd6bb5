"""The compiled programs that move one fixed-size piece between processes, on the CPU back end."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._collectives.broadcast import broadcast
from dpjax._world.join import AXIS, init
from dpjax._world.mesh import by_rows


def aligned(size: int) -> np.ndarray:
    """Uninitialised bytes that `device_put` can use without a copy."""
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size]


def move(piece: np.ndarray, source: int | None, target: int | None) -> np.ndarray:
    """Sends `piece` from `source` to `target`, where None is every process.

    Every process calls it. The result is read-only, and holds the senders' pieces end to end.
    """
    sharding = by_rows(_mesh())
    with jax.core.eval_context():  # The caller may be tracing.
        program = _program(piece.size, source, target)
        local = jax.device_put(piece, _mesh().local_devices[0], may_alias=True)
        shape = (init().size * piece.size,)
        whole = jax.make_array_from_single_device_arrays(shape, sharding, [local])
        return np.asarray(program(whole).addressable_data(0))


@functools.cache
def _mesh() -> Mesh:
    first = {device.process_index: device for device in reversed(jax.devices("cpu"))}
    return Mesh([first[rank] for rank in range(init().size)], (AXIS,))


@functools.cache
def _program(size: int, source: int | None, target: int | None) -> Any:
    def send(piece: jax.Array) -> jax.Array:
        if source is None:
            return lax.all_gather(piece, AXIS, tiled=True)
        if target is None:
            return broadcast(piece, source, AXIS)
        return lax.ppermute(piece, AXIS, [(source, target)])

    mesh = _mesh()
    mapped = jax.shard_map(send, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False)
    pieces = jax.ShapeDtypeStruct((mesh.size * size,), np.uint8, sharding=by_rows(mesh))
    with jax.set_mesh(mesh):
        return jax.jit(mapped).lower(pieces).compile()
