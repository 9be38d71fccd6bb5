"""The global gradient: local sums, one fused reduction, one division."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.low_rank import Arrays, Memory, approximate
from dpjax._collectives.plan import Way
from dpjax._collectives.sparse import is_sparse, map_values, sparse_all_reduce
from dpjax._data.batch import Batch
from dpjax._loss import model_state as states
from dpjax._loss import objective
from dpjax._loss.means import Mean, as_float, either, is_mean
from dpjax._loss.types import Context, Output
from dpjax._rows import parts
from dpjax._train.local import Extremes, Local, Sums, local_sums
from dpjax._train.options import Options
from dpjax._train.program import Report
from dpjax._train.sending import Routes, Sent, routes_of, send, sent_by_layer
from dpjax._trees import PyTree, named_leaves
from dpjax._world.join import AXIS

_SECOND_PASS = (
    "The loss is not linear in its sums over rows, so with accumulate the model takes one more "
    "forward pass, to total them before the backward pass."
)
_GATHERS = (
    "Rows see other rows by position, so global_batch=True gathers them there, and compiles once "
    "for each number of real rows."
)


class Gradients(NamedTuple):
    output: Output
    grads: PyTree
    """NaN when the total weight is zero. A leaf may be `SparseRows` or a `Piece`."""
    tables: dict[int, str]
    report: Report
    counts: jax.Array | bool
    """Whether the total weight is not zero: plain True where that is known beforehand."""
    memory: Memory | None
    routes: Routes
    overwrites: dict[int, jax.Array]
    """The next values of the parameters that are not optimised. Their `grads` are zero."""


def global_gradients(
    loss_fn: Callable[..., Any],
    options: Options,
    params: PyTree,
    ctx: Context,
    batch: Batch,
    count: int | None,
    memory: Memory | None = None,
) -> Gradients:
    """Runs on each device, and gives all of them the same results. `ctx` has no rows yet."""
    routes = routes_of(params, options, memory.errors if memory else ())
    local = local_sums(loss_fn, params, ctx, batch, count, options, routes)
    loss, own_state = local.loss, local.model_state
    state = states.contribution(own_state, loss.state_changes, loss.state_varies, local.sums.rows)
    (sums, state), sent = _reduce(local, state, routes)
    extremes = _extremes(local)
    totals = sums.terms | extremes.terms | {objective.ROWS: sums.rows}
    finished = loss.fn.finish(params, local.ctx, totals, sums.rows)
    factor = _factor(local, params, sums, totals)
    if local.tables.by_rows:
        # Whatever reads a table must end before its update, or XLA copies the table.
        barred = lax.optimization_barrier((sums, state, own_state, finished))
        sums, state, own_state, finished = barred

    structure = jax.tree.structure(params)
    grads = [map_values(lambda x: x * factor, g) for g in structure.flatten_up_to(sums.grads)]
    if memory:
        grads, memory, factors = _low_rank(grads, memory, routes, params)
        sent += factors
    grads = jax.tree.map(
        lambda p, g: map_values(lambda x: x.astype(p.dtype), g), params, structure.unflatten(grads)
    )
    state = states.merged(ctx.model_state, own_state, state, loss.state_varies, sums.rows)
    means = jax.tree.map(Mean.value, sums.metrics, is_leaf=is_mean)
    output = Output(
        sums.loss.value() if sums.loss else jnp.where(sums.rows > 0, as_float(finished.loss), 0),
        sums.loss.weight if sums.loss else sums.rows,
        either(means, finished.metrics),
        states.with_finished(state, finished.model_state, sums.rows),
    )
    decision = loss.fn.decision
    report = Report(
        loss.hazards,
        sent,
        loss.warnings + local.tables.warnings,
        coupled=any(decision.coupling),
        needs_count=decision.gathers,
        notes=(_SECOND_PASS,) * local.second_pass + (_GATHERS,) * decision.gathers,
    )
    counts = True if batch._filled and not loss.weighted else output.weight != 0
    tables = local.tables.paths
    return Gradients(output, grads, tables, report, counts, memory, routes, extremes.overwrites)


def _factor(local: Local, params: PyTree, sums: Sums, totals: objective.Totals) -> Any:
    """What turns the sum of the devices' gradients into the loss's."""
    loss = local.loss
    factor: Any = 1
    if sums.loss and local.late is not None:
        factor = local.scale / sums.loss.weight
    elif local.late is not None:
        factor = local.scale * objective.slopes(loss, params, local.ctx, totals)[local.late].sum()
    if loss.fn.whole_rows:
        # Only an executable from `step.lower` can meet another count, and it must not pass.
        factor *= jnp.where(sums.rows == loss.fn.whole_rows, 1, jnp.nan)
    return factor


def _extremes(local: Local) -> Extremes:
    own, structure = jax.tree.flatten(local.extremes)
    ops = [objective.op_of(local.loss, n) for n in sorted(local.extremes.terms)]
    ops += ["max"] * len(local.extremes.overwrites)
    own = list(map(objective.over_micro_batches, own, ops))
    with jax.named_scope("dpjax_extremes"):
        return structure.unflatten(parts.totals(own, ops))


def _reduce(
    local: Local, state: PyTree, routes: Routes
) -> tuple[tuple[Sums, PyTree], tuple[Sent, ...]]:
    counts = local.sums.terms
    sums = local.sums._replace(terms=jax.tree.map(parts.as_floats, counts))
    named = named_leaves(sums, "", is_sparse) | named_leaves(state, ".model_state")
    names = [name[1:] for name in named]
    leaves, structure = jax.tree.flatten((sums, state), is_sparse)
    ways = {n: routes.ways[n] for n in local.order if n in routes.ways and n not in local.layered}
    # The weight goes last, so every update waits for the backward pass to end. Otherwise XLA copies
    # the parameters that it overwrites, and on the CPU makes the pass wait for buckets' memory.
    ways |= dict.fromkeys(range(len(local.order), len(leaves)), Way())
    dense = [jnp.zeros(0) if is_sparse(x) else x for x in leaves]  # Empty leaves are in no bucket.
    totals, sent = send(routes, dict(zip(names, dense, strict=True)), ways)
    with jax.named_scope("dpjax_sparse"):
        totals = [
            sparse_all_reduce(x, AXIS) if is_sparse(x) else total
            for x, total in zip(leaves, totals, strict=True)
        ]
    layers = tuple(sent_by_layer(routes, n, leaves[n], names) for n in local.layered)
    sums, state = structure.unflatten(totals)
    sums = sums._replace(terms=jax.tree.map(parts.from_floats, sums.terms, counts))
    return (sums, state), layers + sent


def _low_rank(
    grads: list[Any], memory: Memory, routes: Routes, params: PyTree
) -> tuple[list[Any], Memory, tuple[Sent, ...]]:
    """`grads` with the sums of those that PowerSGD sends, which are still this device's."""
    names = list(named_leaves(params, "a factor of grads"))
    record: list[Sent] = []

    def total(factors: Arrays) -> Arrays:
        totals, sent = send(routes, {names[int(k)]: x for k, x in factors.items()})
        record.extend(sent)
        return dict(zip(factors, totals, strict=True))

    with jax.named_scope("dpjax_powersgd"):
        sums, memory = approximate({k: grads[int(k)] for k in memory.errors}, memory, total)
    return [sums.get(str(n), g) for n, g in enumerate(grads)], memory, tuple(record)
