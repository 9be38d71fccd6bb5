"""The global gradient: a step without its optimizer. `value_and_grad` offers it to custom loops."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from dpjax._collectives.cost_model import BucketBytes
from dpjax._collectives.sparse_rows import from_dense, is_sparse, map_values
from dpjax._core.dtypes import is_key
from dpjax._core.per_row import carried_rows, put_back, take_out, without_rows
from dpjax._core.trees import PyTree, by_path, from_paths, without
from dpjax._data.batch import Batch
from dpjax._embeddings.lazy_update import touched
from dpjax._embeddings.tables import count_lookups
from dpjax._execute.replicate import on_mesh, placed_extra, refuse_donated
from dpjax._execute.spmd_function import Report, SpmdFunction
from dpjax._inspect.explain import StepSummary
from dpjax._loss.global_batch import Setting
from dpjax._loss.micro_batches import last_of
from dpjax._loss.objective import make_objective
from dpjax._loss.row_values import in_batch_order, read_carried, write_carried
from dpjax._loss.types import Context, Output
from dpjax._reducers.types import Communicator, Grads, States
from dpjax._runtime.mesh import data_mesh
from dpjax._schedule.order import scheduled
from dpjax._step.backward import local_sums
from dpjax._step.plan import (
    Options,
    Order,
    StepPlan,
    Update,
    leaf_records,
    plan_step,
    storage_notes,
    with_lookups,
)
from dpjax._step.reduce import reduce

_SECOND_PASS = (
    "The loss is not linear in its sums over rows, so with accumulate the model takes one more "
    "forward pass, to total them before the backward pass."
)
_GATHERS = (
    "Rows see other rows by position, so global_batch=True gathers them there, and compiles once "
    "for each number of real rows."
)


class Inputs(NamedTuple):
    ctx: Context
    """Without rows yet, and with the model state as this device stores it."""
    batch: Batch
    real_rows: int | None
    """Of the real rows, if the program depends on it."""
    carried: int | None
    """The number of rows that have `PerRow` values in the model state."""


class Gradients(NamedTuple):
    output: Output
    grads: Grads
    """NaN when the total weight is zero. A leaf may be `SparseRows` or a `Shard`."""
    states: States
    has_weight: jax.Array | bool
    """Whether the total weight is not zero: plain True where that is known beforehand."""
    plan: StepPlan
    """With what the traced loss has shown of the tables."""
    report: Report


def global_gradients(
    loss_fn: Callable[..., Any], plan: StepPlan, params: PyTree, inputs: Inputs, states: States
) -> Gradients:
    """Trace, accumulate, reduce. It runs on each device."""
    ctx, batch, count, carried = inputs
    replicas, rounds, mask = plan.topology.replicas, plan.accumulate, batch.mask
    shared, stored = take_out(ctx.model_state, "model_state")
    ctx = dataclasses.replace(ctx, model_state=shared)
    rows = Batch((batch.data, read_carried(stored, mask, carried)), mask)
    setting = Setting(
        plan.global_batch,
        parts=rounds * replicas,
        rows=replicas * len(batch.mask),
        real_rows=count,
        accumulate=rounds,
        differentiated=True,
        overwrites=bool(plan.updated_by(Update.OVERWRITE)),
        frozen=plan.frozen.keys(),
    )
    objective = make_objective(loss_fn, params, plan.gatherer, ctx, rows, setting)
    loss, last = objective.loss, last_of(objective.micro_batches)
    args = last.args(plan.gatherer.whole(params) if plan.tables else params, ctx)
    lookups, warnings = count_lookups(loss.jaxpr, (*args, last.part), plan.tables)
    plan = with_lookups(plan, lookups)

    comm = Communicator(plan.topology, plan.limits, plan.order is Order.CHAIN, plan.sharding)
    local = local_sums(objective, plan, comm)
    output, grads, states = reduce(objective, comm, local, states)
    own = {name: x[: len(mask)] for name, x in local.per_row.items()}
    listed = {name: in_batch_order(x, mask) for name, x in own.items() if name not in stored}
    output = output._replace(
        metrics=put_back(without_rows(output.metrics), listed, bare=True),
        model_state=put_back(output.model_state, write_carried(stored, own, mask, carried)),
    )

    coupled, gathers = any(loss.fn.decision.coupling), loss.fn.decision.gathers
    notes = (_SECOND_PASS,) * objective.second_pass + (_GATHERS,) * gathers + storage_notes(plan)
    summary = StepSummary(leaf_records(local.plan), tuple(comm.records), notes)
    warnings = loss.warnings + warnings
    report = Report(loss.hazards, warnings, coupled, gathers, summary, carried, bool(listed))
    has_weight = True if batch._filled and not loss.weighted else output.weight != 0
    return Gradients(output, grads, states, has_weight, plan, report)


def in_order(plan: StepPlan, step: Callable[[], PyTree]) -> PyTree:
    """`step()`, with its collectives placed where the plan says so."""
    return scheduled(step) if plan.order is Order.SCHEDULE else step()


class ValueAndGrad(Protocol):
    def __call__(
        self,
        params: PyTree,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        key: jax.Array | None = None,
        extra: PyTree = None,
    ) -> tuple[Output, PyTree]: ...


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    mesh: Mesh | None = None,
    accumulate: int = 1,
    bucket_bytes: BucketBytes = "auto",
    compression: Literal["bf16", "fp16"] | None = None,
    sparse: Sequence[str] = (),
    global_batch: bool | None = None,
    trainable: Any = None,
) -> ValueAndGrad:
    """The machinery of `make_train_step` without the optimizer, for GANs and other custom loops.

    The options are those of `make_train_step`.

    Returns:
        `(params, batch, *, model_state=None, key=None, extra=None) -> (Output, grads)`.
        The `Output` holds the global loss, total weight, metrics and model state. The arguments
        other than `batch` must be the same on every process. Without a `key`, every call draws the
        same random numbers. The gradient of a `sparse` table is a `SparseRows`, and that of a
        frozen leaf is None.

    Example:
        >>> output, grad = dpjax.value_and_grad(lambda w, x: w * x)(2.0, np.array([1.0, 2.0, 3.0]))
        >>> float(output.loss), float(grad)
        (4.0, 2.0)
    """
    mesh = data_mesh(mesh)
    options = Options(mesh, accumulate, bucket_bytes, compression, sparse, global_batch)
    options = options.training(trainable, loss_fn).checked(has_state=False)

    def body(
        given: dict[str, PyTree], batch: Batch, extra: PyTree, count: int | None, _: PyTree
    ) -> tuple[PyTree, Report]:
        plan = plan_step(options, given["params"])
        return in_order(plan, lambda: differentiate(plan, given, batch, extra, count))

    def differentiate(
        plan: StepPlan, given: dict[str, PyTree], batch: Batch, extra: PyTree, count: int | None
    ) -> tuple[PyTree, Report]:
        params = given["params"]
        key = jax.random.key(0) if given["key"] is None else given["key"]
        key = key if is_key(key) else jax.random.wrap_key_data(key)
        ctx = Context(key, given["model_state"], None, step=jnp.zeros((), jnp.int32), extra=extra)
        inputs = Inputs(ctx, batch, count, carried_rows(ctx.model_state))
        result = global_gradients(loss_fn, plan, params, inputs, {})
        grads = dict.fromkeys(plan.frozen)
        for path, x in by_path(without(params, plan.frozen)).items():
            update = result.plan.params[path].update
            grad, idle = result.grads[path], x if update is Update.OVERWRITE else 0
            grad = map_values(functools.partial(_if_weighted, result.has_weight, idle), grad)
            whole_table = update is Update.LAZY and not is_sparse(grad)
            grads[path] = from_dense(grad, touched(grad)) if whole_table else grad
        return (result.output, from_paths(params, grads)), result.report

    function = SpmdFunction(body, mesh, options=options.terms(), loss=lambda out: out[0].loss)

    def apply(
        params: PyTree,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        key: jax.Array | None = None,
        extra: PyTree = None,
    ) -> tuple[Output, PyTree]:
        refuse_donated({"params": params, "model_state": model_state})
        given = on_mesh(mesh, params=params, model_state=model_state, key=key)
        return function(given, batch, placed_extra(mesh, extra))[0]

    return apply


def _if_weighted(has_weight: jax.Array | bool, otherwise: Any, grad: jax.Array) -> jax.Array:
    return jnp.where(has_weight, grad, otherwise)
