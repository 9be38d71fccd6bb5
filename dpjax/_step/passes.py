"""The passes that turn a one-device loss into the global gradient, in their order.

`docs/architecture.md` follows one small loss through them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax

from dpjax._core.trees import PyTree
from dpjax._data.batch import Batch
from dpjax._embeddings.tables import count_lookups
from dpjax._loss.decide import Setting, cannot_accumulate
from dpjax._loss.micro_batches import last_of, micro_batches, prepared_for
from dpjax._loss.objective import make_objective
from dpjax._loss.rewrite import rewrite
from dpjax._loss.sums import TracedLoss, trace_loss
from dpjax._loss.traces import Args, Function
from dpjax._loss.types import Context, Output
from dpjax._memory.rewrite import leaner
from dpjax._partition.rows.parts import Part
from dpjax._partition.stages import CannotStage, Staged, in_stages
from dpjax._reducers.types import Communicator, Grads, States
from dpjax._step.backward import LocalSums, differentiated, local_sums
from dpjax._step.held import check_room, with_held_weights
from dpjax._step.plan import Order, StepPlan, with_lookups
from dpjax._step.reduce import reduce


class Passed(NamedTuple):
    """The global results, and what the passes found out on the way."""

    output: Output
    grads: Grads
    states: States
    real_rows: jax.Array
    plan: StepPlan
    """The plan, with what the traced loss has shown of the tables."""
    loss: TracedLoss
    args: Args
    part: Part
    """The part that `loss` was traced on, together with `args`."""
    local: LocalSums
    passes: float
    """The work of all stages, in forward and backward passes."""
    buckets: tuple[Any, ...]
    warnings: tuple[str, ...]


def run_passes(
    fn: Function,
    plan: StepPlan,
    setting: Setting,
    params: PyTree,
    ctx: Context,
    batch: Batch,
    states: States,
) -> Passed:
    """Runs the passes from Trace to Reduce, on each device.

    `params` are as the device stores them, and `batch` is its rows.
    """
    micro = micro_batches(batch, ctx.key, setting.accumulate, setting.global_batch)
    whole = plan.gatherer.whole(params)

    # Trace and place: find the batch axis of each value, and each site where rows meet.
    rewritten = rewrite(fn, last_of(micro).args(whole, ctx), setting)
    micro = prepared_for(rewritten, micro)

    # Lower: write the code of one micro-batch, with masks and collectives at those sites.
    last = last_of(micro)
    args = last.args(whole, ctx)
    loss = trace_loss(rewritten, args, last.part, "metrics")

    objective = make_objective(loss, params, plan.gatherer, args, last.part)
    lookups, warnings = count_lookups(objective.loss.jaxpr, (*args, last.part), plan.tables)
    plan = with_lookups(plan, lookups)

    # Fit: where memory needs it, tile the widest regions and put checkpoints around the layers.
    jaxpr = leaner(objective.loss.jaxpr, params, plan.choice.recompute, plan.choice.tile_bytes)
    objective = replace(objective, loss=replace(objective.loss, jaxpr=jaxpr))

    # Differentiate it. Sharded parameters are gathered where they are used, and tables give rows.
    # If there is room, weights are instead cast and gathered once for all micro-batches.
    held, plan = with_held_weights(objective, plan) if plan.holds_weights else (objective, plan)
    staged = Staged(differentiated(held, plan), micro)

    # Stage: where micro-batches need each other's values, compute those in earlier loops.
    if setting.accumulate > 1:
        try:
            staged = in_stages(staged.fn, ctx.model_state, micro)
        except CannotStage as why:
            raise cannot_accumulate(rewritten.decision, why, setting.accumulate) from None
    if held is not objective:
        check_room(plan, params, held, staged)

    # Accumulate over the micro-batches, and reduce over the devices.
    comm = Communicator(plan.topology, plan.limits, plan.order is Order.CHAIN, plan.sharding)
    local = local_sums(staged, ctx.model_state, plan, comm)
    output, grads, states, real_rows = reduce(objective, comm, local, states)
    results = output, grads, states, real_rows
    traced = objective.loss, args, last.part
    return Passed(*results, plan, *traced, local, staged.passes, tuple(comm.records), warnings)
