"""The compiled programs that move one fixed-size piece between processes, on the CPU back end."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from dpjax._collectives.broadcast import Pairs, tree
from dpjax._host.plan import CHUNK, SMALLEST
from dpjax._world.join import AXIS, host_mesh, init
from dpjax._world.mesh import by_rows


def aligned(size: int) -> np.ndarray:
    """Uninitialised bytes that `device_put` can use without a copy."""
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size]


@functools.cache
def outbox() -> np.ndarray:
    """Where the piece to send is put."""
    return aligned(CHUNK)


def move(size: int, source: int | None, target: int | None) -> np.ndarray:
    """Sends the outbox's first `size` bytes from `source` to `target`. None is every process.

    Every process calls it. The result has a row for each sender, and is the caller's to keep,
    except on `source`, where it is the outbox.
    """
    world = init()
    with jax.core.eval_context(), jax.disable_jit(False):  # Whatever the caller is inside.
        held = _wrapped(size) if (shared := _shared(size)) is None else shared
        if source is None:
            held = _program(size, None)(held)
        else:
            # A program for each round: choosing what to pass on costs a copy in XLA, and none here.
            for pairs in tree(source, world.size) if target is None else [((source, target),)]:
                received = _program(size, pairs)(held).block_until_ready()
                held = received if any(to == world.rank for _, to in pairs) else held
        if source == world.rank:
            return outbox()[None, :size]
        own = np.asarray(held.addressable_data(0))
    # Nobody else holds this buffer, so it may be written to, which spares a copy.
    memory = (ctypes.c_uint8 * own.size).from_address(own.ctypes.data)
    memory.owner = own  # type: ignore[attr-defined]
    return np.frombuffer(memory, np.uint8).reshape(-1, size)


def _wrapped(size: int) -> jax.Array:
    local = jax.device_put(outbox()[:size], host_mesh().local_devices[0], may_alias=True)
    return jax.make_array_from_single_device_arrays(
        (host_mesh().size * size,), by_rows(host_mesh()), [local]
    )


@functools.cache
def _shared(size: int) -> jax.Array | None:
    """The outbox as an array, if JAX has not copied it. Wrapping anew takes as long as sending."""
    array = _wrapped(size)
    same = array.addressable_data(0).unsafe_buffer_pointer() == outbox().ctypes.data
    return array if same else None


@functools.cache
def _program(size: int, pairs: Pairs | None) -> Any:
    """From each sender to its receiver, or from all to all."""

    def send(piece: jax.Array) -> jax.Array:
        if pairs:
            return lax.ppermute(piece, AXIS, pairs)
        if size <= SMALLEST:  # In one hop, where an all-gather goes round a ring.
            return lax.all_to_all(jnp.tile(piece, mesh.size), AXIS, 0, 0, tiled=True)
        return lax.all_gather(piece, AXIS, tiled=True)

    mesh = host_mesh()
    mapped = jax.shard_map(send, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS))
    pieces = jax.ShapeDtypeStruct((mesh.size * size,), np.uint8, sharding=by_rows(mesh))
    # Unsplit, so that processes with different numbers of cores compile the same program.
    jitted = jax.jit(
        mapped, compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    )
    if jax.sharding.get_abstract_mesh().empty:
        return jitted.lower(pieces).compile()
    # The caller's mesh holds for its thread, and inside shard_map it cannot be changed.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: jitted.lower(pieces).compile()).result()
