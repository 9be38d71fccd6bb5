"""One device's forward and backward passes, summed over its micro-batches.

To overlap communication with the backward pass, buckets must fill in the order that it computes the
gradients, so that order is read from its trace. The gradients of layers under `scan` appear only
when the loop ends, so large ones are reduced inside it, layer by layer.
"""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax._collectives.buckets import plan_buckets
from dpjax._collectives.shards import Shard, is_shard
from dpjax._collectives.sparse_rows import is_sparse, map_values
from dpjax._core.dtypes import accumulation_dtype
from dpjax._core.per_row import PER_ROW, Rows
from dpjax._core.placement import axis_of
from dpjax._core.trees import Path, PyTree, by_path, overlaid, without
from dpjax._embeddings.row_grads import grad_with_rows
from dpjax._jaxpr.grad_order import Origin, origins
from dpjax._jaxpr.interpret import as_function
from dpjax._jaxpr.precision import computed_in_bfloat16
from dpjax._loss.means import Mean
from dpjax._loss.micro_batches import MicroBatch, last_of
from dpjax._loss.objective import Objective, op_of
from dpjax._loss.sums import context_after, next_state
from dpjax._partition.stages import MicroStep, Staged
from dpjax._reducers.at_use import ReducedAtUse
from dpjax._reducers.bfloat16 import Bfloat16AllReduce, Bfloat16ReduceScatter
from dpjax._reducers.reduce_scatter import ReduceScatter
from dpjax._reducers.sparse_rows import SparseAllReduce
from dpjax._reducers.types import Communicator, Grads
from dpjax._schedule.layers import Stacks, run_with_layers
from dpjax._step.accumulate import Accumulated, accumulate
from dpjax._step.plan import LeafPlan, Order, StepPlan, reduces_inside_scan, with_bfloat16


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
    """This device's sums.

    Their `grads` has every parameter, in the order that the backward pass computes them.
    """
    extremes: dict[int, jax.Array]
    """The loss's maxima and minima over rows, stacked by micro-batch."""
    per_row: Rows
    """The `PerRow` values of all micro-batches' rows."""
    model_state: PyTree
    reduced: Collection[Path]
    """The gradients that are summed over devices already, inside their scan."""
    plan: StepPlan
    """The plan, with what the backward pass has shown of the gradients' precision."""


def differentiated(objective: Objective, plan: StepPlan) -> MicroStep:
    """The forward and backward pass, as a function of the model state and one micro-batch."""
    # Under jit it is traced once: for the order, for the loop and for the round after the loop.
    traced = jax.jit(functools.partial(_one_micro_batch, objective, plan))
    return functools.partial(traced, (objective.params, objective.ctx))


def local_sums(staged: Staged, first: PyTree, plan: StepPlan, comm: Communicator) -> LocalSums:
    """Loops over this device's micro-batches, starting from the model state `first`."""
    one, micro_batches, _ = staged
    jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(first, last_of(micro_batches))
    structure = jax.tree.structure(shapes)
    found = origins(jaxpr)
    numbers = structure.unflatten(range(structure.num_leaves))[0].grads
    made = {path: found[numbers[path]] if path in numbers else Origin() for path in plan.params}
    if plan.order is Order.SCHEDULE:
        narrow = computed_in_bfloat16(jaxpr)
        plan = with_bfloat16(plan, [path for path, number in numbers.items() if narrow[number]])
    stacked_by = {p: x.stack for p, x in made.items() if x.stack and plan.params[p].shape[0]}
    inside = [path for path in stacked_by if plan.overlaps and reduces_inside_scan(plan, path)]
    # XLA pipelines a reduce-scatter at its use only if the loop stores the result as it is.
    in_place = [p for p in stacked_by if not isinstance(plan.params[p].reducer, ReducedAtUse)]

    def by_scan(paths: list[Path]) -> list[tuple[int, dict[Path, int]]]:
        """Each scan's number, with the places of those gradients among its results."""
        own = {path: stacked_by[path] for path in paths}
        scans = sorted({scan for scan, _ in own.values()})
        return [(scan, {p: n for p, (s, n) in own.items() if s == scan}) for scan in scans]

    def run(scans: dict[int, Stacks], earlier: Sums | None, *args: PyTree) -> Accumulated:
        # The sums are the first results, so a sum's place among its leaves is its number.
        before = dict(enumerate(jax.tree.leaves(earlier)))
        link = plan.topology.link if plan.order in (Order.SCHEDULE, Order.ROUNDS) else None
        results = run_with_layers(jaxpr, jax.tree.leaves(args), scans, before, link)
        return structure.unflatten(results)

    reducing = {scan: _reducing(plan, comm, places, numbers) for scan, places in by_scan(inside)}
    adding = {
        scan: Stacks(
            {numbers[path]: place for path, place in places.items()},
            {numbers[path]: shapes[0].grads[path].dtype for path in places},
        )
        for scan, places in by_scan(in_place)
    }
    # With a single bucket nothing can overlap, and a round after the loop only adds compile time.
    last = functools.partial(run, reducing) if plan.overlaps or plan.accumulate == 1 else None
    sums, (stacked, extremes, per_row), state = accumulate(
        one, first, micro_batches, last, functools.partial(run, adding)
    )
    for path in inside:
        if isinstance((leaf := plan.params[path]).reducer, ReduceScatter) and plan.sharding:
            sums.grads[path] = Shard(
                sums.grads[path], leaf.shape, axis_of(plan.sharding(leaf.like))
            )
    order = sorted(plan.params, key=lambda path: made[path].time)
    grads = sums.grads | stacked
    sums = sums._replace(grads={path: grads[path] for path in order})
    return LocalSums(sums, extremes, per_row, state, inside, plan)


def _reducing(
    plan: StepPlan, comm: Communicator, places: dict[Path, int], numbers: dict[Path, int]
) -> Stacks:
    """How to reduce the gradients at those `places` among one scan's results."""
    leaves = {"grads" + path: plan.params[path] for path in places}
    number = {name: numbers[leaf.path] for name, leaf in leaves.items()}
    reducers = {name: leaf.reducer for name, leaf in leaves.items()}
    # A pipelined loop copies each gradient into its next round anyway, so packing costs nothing.
    limits = plan.limits._replace(last=plan.limits.largest)
    limits = limits if plan.order is Order.SCHEDULE else limits._replace(alone=0)
    layers = {name: leaf.like.update(shape=leaf.shape[1:]) for name, leaf in leaves.items()}
    buckets = plan_buckets(layers, limits, reducers)
    for bucket in buckets:
        first = leaves[bucket.leaves[0]]
        comm.record(bucket, first.reducer, times=first.shape[0])

    @jax.named_scope("dpjax_bucket_layer")
    def reduce(sums: dict[int, jax.Array]) -> dict[int, jax.Array]:
        totals: Grads = {}
        for bucket in buckets:
            parts = {name: sums[number[name]].astype(bucket.dtype) for name in bucket.leaves}
            totals |= reducers[bucket.leaves[0]].reduce(parts, {}, comm)[0]
        # A shard of a sum keeps its float32 bits. A whole sum has been rounded to what was sent.
        return {
            number[name]: x.data if is_shard(x) else x.astype(held_in(leaves[name]))
            for name, x in totals.items()
        }

    def held_in(leaf: LeafPlan) -> Any:
        is_narrow = leaf.reducer in (Bfloat16AllReduce(), Bfloat16ReduceScatter())
        return jnp.bfloat16 if is_narrow else accumulation_dtype(leaf.dtype)

    results = {numbers[path]: place for path, place in places.items()}
    return Stacks(results, {number[name]: held_in(leaf) for name, leaf in leaves.items()}, reduce)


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
    per_row = {name: x[: len(mask)] for name, x in results.raw.metrics.get(PER_ROW, {}).items()}
    state = next_state(loss, results.model_state, ctx.model_state, mask)
    return sums, (stacked, extremes, per_row), state


def _gradient(objective: Objective, plan: StepPlan, args: tuple[PyTree, ...]) -> tuple[Grads, Any]:
    jaxpr, gatherer, (params, *rest) = objective.loss.jaxpr, objective.gatherer, args
    has_weight = objective.has_weight(args[:3], args[3])

    def target(outputs: list[Any]) -> tuple[jax.Array, Any]:
        results = objective.loss.unflatten(outputs)
        return objective.target(results), results

    def run(params: PyTree) -> list[Any]:
        return as_function(jaxpr)(*jax.tree.leaves((params, rest)))

    def dense(trained: PyTree) -> tuple[jax.Array, Any]:
        return target(gatherer.call(run, overlaid(params, trained), has_weight))

    def summable(path: Path, grad: Any) -> Any:
        is_summed = isinstance(plan.params[path].reducer, ReducedAtUse)
        return map_values(lambda x: objective.summable(results, x, is_summed), grad)

    if by_rows := [p for p, leaf in plan.params.items() if leaf.reducer == SparseAllReduce()]:
        grads, results = grad_with_rows(
            jaxpr, target, args, by_rows, plan.frozen, gatherer, has_weight
        )
    else:
        tree, results = jax.grad(dense, has_aux=True, allow_int=True)(without(params, plan.frozen))
        grads = by_path(tree)
    return {path: summable(path, grad) for path, grad in grads.items()}, results
