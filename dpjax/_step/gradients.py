"""The global gradient: from each device's rows, or where that cannot be, under plain `jit`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dpjax._core.errors import CannotHold, CannotSplit
from dpjax._core.per_row import PER_ROW, put_back, take_out, with_rows_apart, without_rows
from dpjax._core.trees import PyTree, by_path, overlaid, without
from dpjax._data.batch import Batch
from dpjax._embeddings.tables import count_lookups
from dpjax._execute.per_device import while_mapped
from dpjax._execute.spmd_function import Report
from dpjax._execute.xla_options import compiler_options
from dpjax._fallback import policy, whole_batch
from dpjax._inspect.explain import StepSummary
from dpjax._jaxpr.control_flow import Dependence
from dpjax._jaxpr.interpret import replaying
from dpjax._loss.decide import Setting
from dpjax._loss.means import Mean, as_float, either, is_mean
from dpjax._loss.model_state import checked_state
from dpjax._loss.padding import check_count_when_run
from dpjax._loss.row_values import PaddedRows, in_batch_order, read_carried, write_carried
from dpjax._loss.traces import Args, Function
from dpjax._loss.types import Context, Output, call, checked_output
from dpjax._memory.rewrite import leaner
from dpjax._reducers.types import Grads, States
from dpjax._runtime.compat import custom_call
from dpjax._schedule.order import scheduled
from dpjax._step.passes import run_passes
from dpjax._step.plan import (
    Order,
    StepPlan,
    Update,
    holding_weights,
    leaf_records,
    storage_notes,
    with_lookups,
)

_WEIGHT = "dpjax.Output.weight"
"""The key under which a scalar loss's weight travels among the metrics."""
_STAGES = (
    "Micro-batches need each other's sums or rows, so they are accumulated in stages, which take "
    "{:.2f} times the multiplications of one forward and backward pass."
)
_HOLDS = "There is memory to gather the weights once, and to hold them for all micro-batches."
_GATHERS = (
    "Rows see other rows by position, so they are gathered there, and the step compiles once for "
    "each number of real rows."
)


class Inputs(NamedTuple):
    ctx: Context
    """The context without rows yet, and with the model state as this device stores it."""
    batch: Batch
    real_rows: int | None
    """The number of real rows, or None if only the running program will know it."""
    carried: int | None
    """The number of rows that have `PerRow` values in the model state."""
    watches_key: bool = False
    """Whether the report must say if the loss reads its key."""


class Gradients(NamedTuple):
    output: Output
    grads: Grads
    """The gradients, which are NaN when the total weight is zero.

    A leaf may be `SparseRows` or a `Shard`.
    """
    states: States
    has_weight: jax.Array | bool
    """Whether the total weight is not zero: plain True where that is known beforehand."""
    plan: StepPlan
    """The plan, with what the traced loss has shown of the tables."""
    report: Report


Differentiate = Callable[[Callable[..., Any], StepPlan, PyTree, Inputs, States], Gradients]


def _of_rows(loss_fn: Callable[..., Any], exact: bool) -> Function:
    """`loss_fn` of a pair: the user's data, and the values that those rows carry."""

    def fn(params: PyTree, rows: PyTree, ctx: Context) -> Output:
        ctx = dataclasses.replace(ctx, model_state=put_back(ctx.model_state, rows[1]))
        # A loss may edit the containers that it is given, so it gets its own.
        out = checked_output(call(loss_fn, params, rows[0], jax.tree.map(lambda x: x, ctx)))
        state, carried = take_out(checked_state(out.model_state, ctx.model_state), "model_state")
        metrics = with_rows_apart(out.metrics, "metrics", carried)
        if exact and out.weight is not None and not out.weight.ndim:
            # On one device it cancels, so it is only totalled, as a metric is.
            return Output(out.loss, None, metrics | {_WEIGHT: out.weight}, state)
        return out._replace(metrics=metrics, model_state=state)

    return fn


def _with_scalar_weight(output: Output) -> Output:
    """Moves a scalar weight, which `_of_rows` put among the metrics, back to `Output.weight`."""
    if _WEIGHT not in output.metrics:
        return output
    metrics = dict(output.metrics)
    weight = jnp.where(output.weight != 0, as_float(metrics.pop(_WEIGHT)), 0)
    return output._replace(
        loss=jnp.where(weight != 0, output.loss, 0), weight=weight, metrics=metrics
    )


class _AlsoByBackwardRules(Dependence):
    """A `Dependence` in which a custom derivative's results depend on all of its operands.

    Its rule may read an operand that its value does not.
    """

    def equation(self, eqn: core.JaxprEqn, args: list[int]) -> list[int]:
        return self.operation(eqn, args) if custom_call(eqn) else super().equation(eqn, args)


def _reads_key(jaxpr: Any, args: Args, *more: PyTree) -> bool:
    params, rows, ctx = jax.tree.map(lambda _: 0, args)
    labels = (
        params,
        rows,
        dataclasses.replace(ctx, key=1, row_keys=1),
        jax.tree.map(lambda _: 0, more),
    )  # type: ignore[arg-type]
    return any(_AlsoByBackwardRules().run(jaxpr, jax.tree.leaves(labels)))


def split_gradients(
    loss_fn: Callable[..., Any], plan: StepPlan, params: PyTree, inputs: Inputs, states: States
) -> Gradients:
    """The gradient from each device's rows. It runs on each device, and may raise `CannotSplit`."""
    ctx, batch, count, carried, _ = inputs
    replicas, mask, exact = plan.topology.replicas, batch.mask, plan.global_batch
    shared, stored = take_out(ctx.model_state, "model_state")
    ctx = dataclasses.replace(ctx, model_state=shared)
    rows = Batch((batch.data, read_carried(stored, mask, carried)), mask)
    setting = Setting(
        exact,
        parts=plan.accumulate * replicas,
        real_rows=count or replicas * len(mask),
        accumulate=plan.accumulate,
        differentiated=True,
        overwrites=bool(plan.updated_by(Update.OVERWRITE)),
        frozen=plan.frozen.keys(),
    )
    with policy.rewriting(exact):
        passed = run_passes(_of_rows(loss_fn, exact), plan, setting, params, ctx, rows, states)
    loss, local, output = passed.loss, passed.local, passed.output
    is_weighted = loss.weighted or _WEIGHT in output.metrics
    output = _with_scalar_weight(output)
    own = {name: x[: len(mask)] for name, x in local.per_row.items()}
    listed = {name: in_batch_order(x, mask) for name, x in own.items() if name not in stored}
    output = output._replace(
        metrics=put_back(without_rows(output.metrics), listed, bare=True),
        model_state=put_back(output.model_state, write_carried(stored, own, mask, carried)),
    )

    decision = loss.fn.decision
    if count is None and exact and not decision.gathers:
        holds_for = functools.partial(while_mapped, plan.topology.mesh, loss.fn.holds_for)
        check_count_when_run(functools.cache(holds_for), passed.real_rows, setting.real_rows)
    notes = [_STAGES.format(passed.passes)] if passed.passes > 1 else []
    notes += [_HOLDS] if plan.holds_weights and plan.gatherer.is_needed else []
    notes += [_GATHERS] if decision.gathers else []
    notes += storage_notes(plan)
    # Collectives of the loss's own would see each micro-batch by itself.
    may_accumulate = exact and not loss.fn.is_per_device
    summary = StepSummary(leaf_records(local.plan), passed.buckets, tuple(notes), may_accumulate)
    report = Report(
        loss.hazards,
        decision.warnings + passed.warnings,
        None if decision.gathers else loss.fn.holds_for,
        summary,
        carried,
        lists_rows=bool(listed),
        reads_key=inputs.watches_key and _reads_key(loss.jaxpr, passed.args, passed.part),
    )
    has_weight = True if batch._filled and not is_weighted else output.weight != 0
    return Gradients(output, passed.grads, passed.states, has_weight, passed.plan, report)


def whole_gradients(
    why: CannotSplit,
    unhonoured: list[str],
    loss_fn: Callable[..., Any],
    plan: StepPlan,
    params: PyTree,
    inputs: Inputs,
    states: States,
) -> Gradients:
    """The gradient from global arrays, under plain `jit`. It refuses the `unhonoured` options."""
    ctx, batch, count, carried, _ = inputs
    real = whole_batch.RealRows(batch.mask, count or len(batch.mask))
    fn, args = _of_rows(loss_fn, exact=True), whole_batch.arguments(params, batch, ctx, real)

    def objective(trained: PyTree) -> tuple[jax.Array, tuple[Output, Mean]]:
        out = fn(overlaid(params, trained), *args[1:])
        mean = whole_batch.loss_sum(out)
        return mean.total / mean.weight, (out, mean)

    with policy.as_on_one_device(why):
        trained = without(params, plan.frozen)
        target: Callable[..., Any] = objective
        if plan.choice.recompute:  # No tiles: a loop over the sharded batch axis would gather it.
            jaxpr, shapes = jax.make_jaxpr(objective, return_shape=True)(trained)
            target = replaying(leaner(jaxpr, None, plan.choice.recompute, 0), shapes)
        grads, (out, mean) = jax.grad(target, has_aux=True)(trained)
    means, others = whole_batch.means_and_others(
        out, whole_batch.has_rows(fn, args, out), real.count
    )
    devices = plan.topology.replicas
    warnings = policy.notice(why, real.count, len(batch.mask), devices, unhonoured, plan.accumulate)
    if plan.tables:
        lookups, more = count_lookups(jax.make_jaxpr(fn)(*args), args, plan.tables)
        plan, warnings = with_lookups(plan, lookups), warnings + more

    has_rows, stored = batch.mask.any(), take_out(ctx.model_state, "model_state")[1]
    own = out.metrics.get(PER_ROW, {})
    listed = {name: PaddedRows(x) for name, x in own.items() if name not in stored}
    metrics = either(jax.tree.map(Mean.value, means, is_leaf=is_mean), others, 0)
    state = jax.tree.map(
        lambda new, old: jnp.where(has_rows, new, old), out.model_state, args[2].model_state
    )
    output = Output(
        jnp.where(has_rows, mean.value(), 0),
        jnp.where(has_rows, mean.weight if out.loss.ndim else float(real.count), 0),
        put_back(
            jax.tree.map(lambda x: jnp.where(has_rows, x, jnp.zeros_like(x)), metrics),
            listed,
            bare=True,
        ),
        put_back(state, whole_batch.with_carried(stored, own, real)),
    )
    output = _with_scalar_weight(output)
    # Only an executable from `step.lower` can meet another count, and it must not pass.
    is_right = batch.mask.sum() == real.count
    grads = {path: jnp.where(is_right, x, jnp.nan) for path, x in by_path(grads).items()}
    output = output._replace(loss=jnp.where(is_right | ~has_rows, output.loss, jnp.nan))
    note = f"The step runs under plain jit, because {why.reason}."
    records = tuple(
        x._replace(reduction="by XLA") if x.reduction != "none" else x for x in leaf_records(plan)
    )
    report = Report(
        warnings=warnings,
        holds_for=None,
        summary=StepSummary(records, (), (note,)),
        carried=carried,
        lists_rows=bool(listed),
        reads_key=inputs.watches_key and _reads_key(jax.make_jaxpr(fn)(*args), args),
        is_split=False,
    )
    return Gradients(output, grads, states, output.weight != 0, plan, report)


def in_order(
    plan: StepPlan, step: Callable[[StepPlan], tuple[PyTree, Report]]
) -> tuple[PyTree, Report]:
    """Runs `step` by the fastest form of the plan that fits, and orders its collectives."""

    def run(plan: StepPlan) -> tuple[PyTree, Report]:
        if plan.order is Order.SCHEDULE:
            return scheduled(lambda: step(plan), plan.topology.link)
        return step(plan)

    if holding := holding_weights(plan):
        with contextlib.suppress(CannotHold):
            results, report = run(holding)
            # Its gradients travel in buckets, whatever the layout.
            options = compiler_options(plan.topology.mesh.devices.flat[0].platform)
            return results, dataclasses.replace(report, xla_options=options)
    return run(plan)
