"""The compiled programs that move one fixed-size chunk between processes, on the CPU back end."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dpjax._collectives.rounds import Pairs, broadcast_tree
from dpjax._core.topology import AXIS
from dpjax._host import bruck
from dpjax._host.plan import FEW
from dpjax._host.zero_copy import outbox, outbox_array, writable
from dpjax._runtime.world import host_mesh, init

Route = Pairs | Literal["all-gather", "all-reduce"]
"""How a chunk travels. With the chunk's size, this is all that tells one program from another."""
_SMALL = 1 << 12


def move(size: int, source: int | None, target: int | None) -> np.ndarray:
    """Sends the outbox's first `size` bytes from `source` to `target`. None is every process.

    Every process calls it. The result has a row for each sender, and is the caller's to keep,
    except on `source`, where it is the outbox.
    """
    world = init()
    with jax.core.eval_context(), jax.disable_jit(False):  # Even if the caller is tracing.
        held = outbox_array(size)
        if source is None:
            held = _program(size, "all-gather")(held)
        else:
            hops = broadcast_tree(source, world.size) if target is None else [((source, target),)]
            # One program for each hop. Within one program, choosing between the received chunk
            # and the held one would be a select, which copies. In Python the choice is free.
            for pairs in hops:
                received = _program(size, pairs)(held).block_until_ready()
                held = received if any(to == world.rank for _, to in pairs) else held
        if source == world.rank:
            return outbox()[None, :size]
        return writable(held).reshape(-1, size)


def merge(size: int) -> np.ndarray:
    """The bitwise or of the first `size` bytes of all outboxes. Every process calls it."""
    with jax.core.eval_context(), jax.disable_jit(False):
        return writable(_program(size, "all-reduce")(outbox_array(size)))


def lower(mesh: Mesh | AbstractMesh, size: int, route: Route) -> jax.stages.Lowered:
    """The program for a mesh with one device of each process. An abstract mesh needs no job."""

    def send(chunk: jax.Array) -> jax.Array:
        if isinstance(route, tuple):
            return lax.ppermute(chunk, AXIS, route)
        if route == "all-reduce":
            return bruck.all_gather(bruck.reduce_scatter(chunk))
        if mesh.size > FEW:
            return bruck.all_gather(chunk)
        if size <= _SMALL:  # In one hop, where an all-gather goes round a ring.
            return lax.all_to_all(jnp.tile(chunk, mesh.size), AXIS, 0, 0, tiled=True)
        return lax.all_gather(chunk, AXIS, tiled=True)

    mapped = jax.shard_map(send, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS))
    sharding = NamedSharding(mesh, P(AXIS))
    chunks = jax.ShapeDtypeStruct((mesh.size * size,), np.uint8, sharding=sharding)
    # This pass splits kernels by the number of cores, and all processes need the same program.
    jitted = jax.jit(
        mapped, compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    )
    return jitted.trace(chunks).lower(lowering_platforms=("cpu",))


@functools.cache
def _program(size: int, route: Route) -> Any:
    mesh = host_mesh()
    if jax.sharding.get_abstract_mesh().empty:
        return lower(mesh, size, route).compile()
    # The caller has set another mesh, which cannot be unset inside shard_map. The setting is
    # thread-local, so compile in a fresh thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: lower(mesh, size, route).compile()).result()
