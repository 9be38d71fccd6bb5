"""The global gradient: local sums, one fused reduction, one division."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from dpjax._checks import check_count
from dpjax._collectives.plan import BucketBytes, bucket_limit, plan_buckets
from dpjax._collectives.reduce import reduce_buckets
from dpjax._collectives.sparse import is_sparse, map_values, sparse_all_reduce
from dpjax._data.batch import Batch
from dpjax._train import model_state as states
from dpjax._train.local import local_sums
from dpjax._train.objective import Mean, Output, is_mean
from dpjax._train.program import Report
from dpjax._trees import PyTree, named_leaves
from dpjax._world.join import AXIS

_SWAP_BYTES = 128 << 10


@dataclasses.dataclass(frozen=True)
class Options:
    accumulate: int
    bucket_bytes: int
    sparse: tuple[str, ...]
    swap: bool
    """Whether two CPU processes swap large buckets, which spares Gloo's all-reduce its copies."""


class Gradients(NamedTuple):
    output: Output
    grads: PyTree
    """NaN when the total weight is zero. Large sparse tables have `SparseRows`."""
    tables: dict[int, str]
    report: Report
    counts: jax.Array | bool
    """Whether the total weight is not zero: plain True where that is known beforehand."""


def make_options(
    mesh: Mesh, accumulate: int, bucket_bytes: BucketBytes, sparse: Sequence[str]
) -> Options:
    paths = (sparse,) if isinstance(sparse, str) else sparse
    if not isinstance(paths, Collection) or not all(isinstance(path, str) for path in paths):
        raise TypeError(f"sparse={sparse!r} is not valid. Pass paths such as ['embed/embedding'].")
    pair = mesh.size == 2 and mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu"
    return Options(
        check_count("accumulate", accumulate),
        bucket_limit(bucket_bytes),
        tuple(sorted(paths)),
        swap=pair and bucket_bytes == "auto",
    )


def _sum(x: jax.Array, swap: bool) -> jax.Array:
    if swap and x.nbytes >= _SWAP_BYTES:
        return x + lax.ppermute(x, AXIS, [(0, 1), (1, 0)])
    return lax.psum(x, AXIS)


def global_gradients(
    loss_fn: Callable[..., Any],
    options: Options,
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    batch: Batch,
) -> Gradients:
    """Runs on each device, and gives all of them the same results."""
    sums, own_state, scale, loss, tables = local_sums(
        loss_fn, params, model_state, key, batch, options.accumulate, options.sparse
    )
    state = states.contribution(own_state, loss.state_changes, loss.state_varies, sums.rows)
    named = named_leaves(sums, "", is_sparse) | named_leaves(state, ".model_state")
    parts, structure = jax.tree.flatten((sums, state), is_sparse)
    dense = [jnp.zeros(0) if is_sparse(x) else x for x in parts]  # Empty leaves are in no bucket.
    # A single device has nothing to send, so packing would be all cost.
    plan = plan_buckets(dense, options.bucket_bytes) if lax.axis_size(AXIS) > 1 else ()
    totals = reduce_buckets(dense, plan, lambda x: _sum(x, options.swap))
    with jax.named_scope("dpjax_sparse"):
        sums, state = structure.unflatten(
            sparse_all_reduce(x, AXIS) if is_sparse(x) else total
            for x, total in zip(parts, totals, strict=True)
        )

    weight = sums.loss.weight
    factor = 1 if scale is None else scale / weight
    grads = jax.tree.map(
        lambda p, g: map_values(lambda x: (x * factor).astype(p.dtype), g), params, sums.grads
    )
    output = Output(
        sums.loss.value(),
        weight,
        jax.tree.map(Mean.value, sums.metrics, is_leaf=is_mean),
        states.merged(model_state, own_state, state, loss.state_varies, sums.rows),
    )
    report = Report(loss.blind, plan, tuple(name[1:] for name in named), tables.warnings)
    counts = True if batch._filled and not loss.weighted else weight != 0
    return Gradients(output, grads, tables.paths, report, counts)
