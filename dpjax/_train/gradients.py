"""The global gradient: local sums, one fused reduction, one division."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh

from dpjax._checks import check_count
from dpjax._collectives.plan import BucketBytes, bucket_limit, plan_buckets
from dpjax._collectives.reduce import reduce_buckets
from dpjax._data.batch import Batch
from dpjax._train import model_state as states
from dpjax._train.local import local_sums
from dpjax._train.objective import Mean, Output, is_mean
from dpjax._train.program import Report
from dpjax._trees import PyTree, named_leaves
from dpjax._world.join import AXIS

_SWAP_BYTES = 512 << 10


@dataclasses.dataclass(frozen=True)
class Options:
    accumulate: int
    bucket_bytes: int
    swap: bool
    """Whether two CPU processes exchange large buckets. Gloo's all-reduce copies them twice more."""


def make_options(mesh: Mesh, accumulate: int, bucket_bytes: BucketBytes) -> Options:
    pair = mesh.size == 2 and mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu"
    accumulate = check_count("accumulate", accumulate)
    return Options(accumulate, bucket_limit(bucket_bytes), swap=pair and bucket_bytes == "auto")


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
) -> tuple[Output, PyTree, Report]:
    """Runs on each device, and gives all the same results. At zero weight, the gradient is NaN."""
    sums, own_state, scale, loss = local_sums(
        loss_fn, params, model_state, key, batch, options.accumulate
    )
    state = states.contribution(own_state, loss.state_changes, loss.state_varies, sums.rows)
    named = named_leaves(sums, "") | named_leaves(state, ".model_state")
    leaves, structure = jax.tree.flatten((sums, state))
    # A single device has nothing to send, so packing would be all cost.
    plan = plan_buckets(leaves, options.bucket_bytes) if lax.axis_size(AXIS) > 1 else ()
    sums, state = structure.unflatten(reduce_buckets(leaves, plan, lambda x: _sum(x, options.swap)))

    weight = sums.loss.weight
    factor = scale / weight
    grads = jax.tree.map(lambda g, p: (g * factor).astype(p.dtype), sums.grads, params)
    output = Output(
        sums.loss.value(),
        weight,
        jax.tree.map(Mean.value, sums.metrics, is_leaf=is_mean),
        states.merged(model_state, own_state, state, sums.rows),
    )
    return output, grads, Report(loss.blind, plan, tuple(name[1:] for name in named))
