"""The global gradient: local sums, one fused reduction, one division."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.plan import plan_buckets
from dpjax._collectives.reduce import reduce_buckets
from dpjax._data.batch import Batch
from dpjax._train import model_state as states
from dpjax._train.local import local_sums
from dpjax._train.objective import Mean, Output, is_mean
from dpjax._train.program import Report
from dpjax._trees import PyTree, named_leaves
from dpjax._world.join import AXIS


@dataclasses.dataclass(frozen=True)
class Options:
    accumulate: int
    bucket_bytes: int


def global_gradients(
    loss_fn: Callable[..., Any],
    options: Options,
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    batch: Batch,
) -> tuple[Output, PyTree, Report]:
    """Runs on each device, and gives all of them the same results."""
    sums, own_state, scale, loss = local_sums(
        loss_fn, params, model_state, key, batch, options.accumulate
    )
    state = states.contribution(own_state, loss.state_changes, loss.state_varies, sums.rows)
    named = named_leaves(sums, "") | named_leaves(state, ".model_state")
    leaves, structure = jax.tree.flatten((sums, state))
    # A single device has nothing to send, so packing would be all cost.
    plan = plan_buckets(leaves, options.bucket_bytes) if lax.axis_size(AXIS) > 1 else ()
    sums, state = structure.unflatten(reduce_buckets(leaves, plan, lambda x: lax.psum(x, AXIS)))

    weight = sums.loss.weight
    grads = jax.tree.map(
        lambda g, p: jnp.where(weight != 0, g * (scale / weight), 0).astype(p.dtype),
        sums.grads,
        params,
    )
    output = Output(
        sums.loss.value(),
        weight,
        jax.tree.map(Mean.value, sums.metrics, is_leaf=is_mean),
        states.merged(model_state, own_state, state, sums.rows),
    )
    return output, grads, Report(loss.blind, plan, tuple(name[1:] for name in named))
