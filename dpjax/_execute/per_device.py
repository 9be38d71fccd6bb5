"""`shard_map` over the one data axis, for arrays that may be sharded within groups.

Such an array's sharding needs a mesh of two axes, while a step and the user's collectives know only
one. So on the way in it is relabelled as a longer array, of which every device has its own part,
and back on the way out. No data moves.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dpjax._core.topology import AXIS, HYBRID_AXES
from dpjax._core.trees import PyTree
from dpjax._runtime.compat import lowering_with_two_meshes, tracing_a_loss


def per_device(
    fn: Callable[..., PyTree], mesh: Mesh, in_specs: PyTree, out_specs: PyTree
) -> Callable[..., PyTree]:
    """`fn` under `shard_map`.

    The specs are prefixes, with a `NamedSharding` for each array that is sharded in groups.
    """
    given, results = jax.tree.map(
        lambda x: x if isinstance(x, P) else _over(x, AXIS), (in_specs, out_specs)
    )
    # With check_vma, JAX would sum each gradient by itself, and refuse ordinary scans.
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=given, out_specs=results, check_vma=False)
    return lambda *args: _relabelled(mapped(*_relabelled(args, in_specs, True)), out_specs, False)


def lowered(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """`traced.lower()`, for a program that may hold arrays that are sharded within groups."""
    with lowering_with_two_meshes():
        return traced.lower()


def while_mapped(mesh: Mesh, fn: Callable[..., Any], *args: Any) -> Any:
    """What Python code gives while JAX is tracing under `shard_map`. Nothing runs on a device."""
    results = []

    @tracing_a_loss(AXIS)
    def body() -> None:
        results.append(fn(*args))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jax.eval_shape(per_device(body, mesh, (), None))
    return results[0]


def _over(sharding: NamedSharding, axes: Any) -> P:
    return P(*(name and axes for name in sharding.spec))


def _relabelled(tree: PyTree, specs: PyTree, inwards: bool) -> PyTree:
    def one(spec: P | NamedSharding, x: PyTree) -> PyTree:
        if isinstance(spec, P):
            return x
        pair = spec.spec, _over(spec, HYBRID_AXES)
        old, new = pair if inwards else pair[::-1]
        options: Any = {"mesh": spec.mesh, "in_specs": (old,), "out_specs": new, "check_vma": False}
        with jax.sharding.use_abstract_mesh(spec.mesh.abstract_mesh):
            return jax.shard_map(lambda x: x, **options)(x)

    return jax.tree.map(one, specs, tree)
