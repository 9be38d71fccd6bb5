"""The compiled programs that move one fixed-size piece between processes, on the CPU back end."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from dpjax._collectives.broadcast import Pairs, tree
from dpjax._core.topology import AXIS
from dpjax._host.plan import SMALLEST
from dpjax._host.zero_copy import outbox, outbox_array, writable
from dpjax._runtime.mesh import by_rows
from dpjax._runtime.world import host_mesh, init


def move(size: int, source: int | None, target: int | None) -> np.ndarray:
    """Sends the outbox's first `size` bytes from `source` to `target`. None is every process.

    Every process calls it. The result has a row for each sender, and is the caller's to keep,
    except on `source`, where it is the outbox.
    """
    world = init()
    with jax.core.eval_context(), jax.disable_jit(False):  # Whatever the caller is inside.
        held = outbox_array(size)
        if source is None:
            held = _program(size, None)(held)
        else:
            # A program for each round: choosing what to pass on costs a copy in XLA, and none here.
            for pairs in tree(source, world.size) if target is None else [((source, target),)]:
                received = _program(size, pairs)(held).block_until_ready()
                held = received if any(to == world.rank for _, to in pairs) else held
        if source == world.rank:
            return outbox()[None, :size]
        return writable(held).reshape(-1, size)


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
