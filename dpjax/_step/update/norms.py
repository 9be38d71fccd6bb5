"""The global norms of the gradient, the update and the parameters, for logging.

Each device sums the squares of what it holds. If any of that is sharded, one all-reduce of three
numbers completes them.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from dpjax._collectives.shards import is_shard
from dpjax._collectives.sparse_rows import is_sparse
from dpjax._core.dtypes import accumulation_dtype
from dpjax._core.topology import AXIS, Topology
from dpjax._core.trees import Path, PyTree, by_path
from dpjax._embeddings.lazy_update import owned_rows


def magnitudes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: abs(x.astype(accumulation_dtype(x.dtype))), tree)


def recording(
    optimizer: optax.GradientTransformation, paths: Iterable[Path]
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, with the sizes of its updates to `paths` beside its state.

    As state they pass through a sharded or a skipped update. They never leave the step, so XLA
    fuses them into their sum. The difference of the parameters would lose a small update's digits.
    """
    inner, paths = optax.with_extra_args_support(optimizer), set(paths)

    def sizes(tree: PyTree) -> dict[Path, Any]:
        return magnitudes({path: x for path, x in by_path(tree).items() if path in paths})

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> PyTree:
        updates, own = inner.update(grads, state[0], params, **extra)
        return updates, (own, sizes(updates))

    return optax.GradientTransformationExtraArgs(lambda p: (inner.init(p), sizes(p)), update)


def rows_that_move(table: Any, grad: Any) -> Any:
    """The table's rows that a lazy update may change, and zeros for the padding of `grad`."""
    if is_sparse(grad):
        indices = owned_rows(grad, table).indices
        table = jax.tree.map(lambda x: x.at[indices].get(mode="fill", fill_value=0), table)
    return jax.tree.map(lambda x: x.astype(accumulation_dtype(x.dtype)), table)


def global_norms(named: Mapping[str, list[Any]], topology: Topology) -> dict[str, jax.Array]:
    """The global norm of each named list of arrays, `Shard`s and `SparseRows`."""

    def squares(sharded: bool) -> jax.Array:
        def total(nodes: list[Any]) -> jax.Array:
            own = [x.values if is_sparse(x) else x for x in nodes if is_shard(x) == sharded]
            return sum(
                (jnp.square(x).sum() for x in jax.tree.leaves(magnitudes(own))), jnp.zeros(())
            )

        return jnp.stack([total(nodes) for nodes in named.values()])

    totals = squares(False)
    if any(is_shard(x) for nodes in named.values() for x in nodes):
        in_first_group = lax.axis_index(AXIS) < topology.shards
        with jax.named_scope("dpjax_norms"):
            totals += lax.psum(jnp.where(in_first_group, squares(True), 0), AXIS)
    return dict(zip(named, jnp.sqrt(totals), strict=True))
