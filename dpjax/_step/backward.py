"""One device's forward and backward passes, summed over its micro-batches.

To overlap communication with the backward pass, buckets must fill in the order that it computes the
gradients, so that order is read from its trace. The gradients of layers under `scan` appear only
when the loop ends, so large ones are all-reduced inside it, layer by layer.
"""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dpjax._collectives.buckets import Bucket
from dpjax._collectives.sparse_rows import is_sparse, map_values
from dpjax._core.dtypes import accumulation_dtype
from dpjax._core.trees import Path, PyTree, by_path
from dpjax._embeddings.row_grads import grad_with_rows
from dpjax._jaxpr.grad_order import Origin, origins, run_with_layers
from dpjax._loss.means import Mean
from dpjax._loss.micro_batches import MicroBatch, last_of
from dpjax._loss.objective import Objective, op_of
from dpjax._loss.trace import context_after, next_state
from dpjax._reducers.sparse_rows import SparseAllReduce
from dpjax._reducers.types import Communicator, Grads
from dpjax._step.accumulate import Accumulated, accumulate
from dpjax._step.plan import LeafPlan, StepPlan, reduces_inside_scan


class Sums(NamedTuple):
    """What adds over micro-batches and devices. The field names appear in `explain`."""

    grads: Grads
    loss: Mean | None
    metrics: PyTree
    rows: jax.Array
    terms: dict[int, jax.Array]
    """The loss's sums over rows, by the number of their site."""


class LocalSums(NamedTuple):
    sums: Sums
    """Its `grads` has every parameter, in the order that the backward pass computes them."""
    extremes: dict[int, jax.Array]
    """The loss's maxima and minima over rows, stacked by micro-batch."""
    model_state: PyTree
    reduced: Collection[Path]
    """The gradients that are summed over devices already, inside their scan."""


def local_sums(objective: Objective, plan: StepPlan, comm: Communicator) -> LocalSums:
    # Under jit it is traced once: for the order, for the loop and for the round after the loop.
    traced = jax.jit(functools.partial(_one_micro_batch, objective, plan))
    one = functools.partial(traced, (objective.params, objective.ctx))
    first, micro_batches = objective.ctx.model_state, objective.micro_batches
    jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(first, last_of(micro_batches))
    structure = jax.tree.structure(shapes)
    found = origins(jaxpr)
    numbers = structure.unflatten(range(structure.num_leaves))[0].grads
    made = {path: found[numbers[path]] if path in numbers else Origin() for path in plan.params}
    stacks = {
        path: origin.stack
        for path, origin in made.items()
        if origin.stack and plan.overlaps and reduces_inside_scan(plan, path)
    }

    def after_loop(earlier: Sums | None, state: PyTree, micro_batch: MicroBatch) -> Accumulated:
        # The sums are the first results, so a sum's place among its leaves is its number.
        before = dict(enumerate(jax.tree.leaves(earlier)))
        layers = {
            numbers[path]: (stack, functools.partial(_reduce_layer, plan.params[path], comm))
            for path, stack in stacks.items()
        }
        args = jax.tree.leaves((state, micro_batch))
        return structure.unflatten(run_with_layers(jaxpr, args, layers, before))

    # With a single bucket nothing can overlap, and a round after the loop only adds compile time.
    last = after_loop if plan.overlaps or len(micro_batches.key) == 1 else None
    sums, (stacked, extremes), state = accumulate(one, first, micro_batches, last)
    order = sorted(plan.params, key=lambda path: made[path].time)
    grads = sums.grads | stacked
    return LocalSums(sums._replace(grads={p: grads[p] for p in order}), extremes, state, stacks)


def _reduce_layer(leaf: LeafPlan, comm: Communicator, layer: jax.Array) -> jax.Array:
    name, layer = "grads" + leaf.path, layer.astype(accumulation_dtype(layer.dtype))
    comm.record(Bucket((name,), layer.dtype, layer.nbytes), leaf.reducer, times=leaf.shape[0])
    with jax.named_scope("dpjax_bucket_layer"):
        return leaf.reducer.reduce({name: layer}, {}, comm)[0][name]


def _one_micro_batch(
    objective: Objective, plan: StepPlan, shared: PyTree, state: PyTree, micro_batch: MicroBatch
) -> Accumulated:
    loss, mask = objective.loss, micro_batch.part.mask
    params, ctx = shared[0], context_after(loss, shared[1], state)
    grads, results = _gradient(objective, plan, (*micro_batch.args(params, ctx), micro_batch.part))
    stacked = {
        path: grads.pop(path) if is_sparse(grads[path]) else grads.pop(path)[None]
        for path, leaf in plan.params.items()
        if not leaf.reducer.adds
    }
    terms = {n: term.value for n, term in results.terms.items()}
    extremes = {n: terms.pop(n)[None] for n in list(terms) if op_of(loss, n) != "sum"}
    sums = Sums(grads, results.loss, results.metrics, mask.sum(dtype=jnp.float32), terms)
    return sums, (stacked, extremes), next_state(loss, results.model_state, ctx.model_state, mask)


def _gradient(objective: Objective, plan: StepPlan, args: tuple[PyTree, ...]) -> tuple[Grads, Any]:
    jaxpr, (params, *rest) = objective.loss.jaxpr, args

    def target(outputs: list[Any]) -> tuple[jax.Array, Any]:
        results = objective.loss.unflatten(outputs)
        return objective.target(results), results

    def dense(params: PyTree) -> tuple[jax.Array, Any]:
        return target(core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves((params, rest))))

    if by_rows := [p for p, leaf in plan.params.items() if leaf.reducer == SparseAllReduce()]:
        grads, results = grad_with_rows(jaxpr, target, args, by_rows)
    else:
        tree, results = jax.grad(dense, has_aux=True, allow_int=True)(params)
        grads = by_path(tree)
    summable = functools.partial(objective.summable, results)
    return {path: map_values(summable, grad) for path, grad in grads.items()}, results
