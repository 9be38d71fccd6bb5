"""One device's sums over its micro-batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.plan import wide
from dpjax._collectives.sparse import is_sparse, map_values
from dpjax._data.batch import Batch
from dpjax._loss import objective
from dpjax._loss.global_batch import Setting
from dpjax._loss.means import Mean
from dpjax._loss.micro_batches import MicroBatch, last_of, micro_batches, prepare
from dpjax._loss.model_state import checked_state
from dpjax._loss.trace import Results, TracedLoss, trace_loss
from dpjax._loss.traces import overwritten
from dpjax._loss.types import Context, Output, call, checked_output
from dpjax._train.backward import origins, run_with_layers
from dpjax._train.options import Options
from dpjax._train.sending import Routes, leaves_by_layer, send_layer
from dpjax._train.tables import Tables, differentiate, follow_tables
from dpjax._trees import PyTree
from dpjax._world.join import AXIS


class Sums(NamedTuple):
    """What adds over micro-batches and devices."""

    grads: PyTree
    loss: Mean | None
    metrics: PyTree
    rows: jax.Array
    terms: dict[int, jax.Array]


class Extremes(NamedTuple):
    """What takes a maximum or a minimum instead. Each is stacked by micro-batch."""

    terms: dict[int, jax.Array]
    overwrites: dict[int, jax.Array]
    """The next values of the parameters that are overwritten with their gradients."""


class Local(NamedTuple):
    sums: Sums
    extremes: Extremes
    model_state: PyTree
    late: int | None
    """The term whose gradient, divided by `scale`, `sums.grads` is. None if it is the loss's."""
    scale: float
    loss: TracedLoss
    ctx: Context
    tables: Tables
    order: list[int]
    """The positions of the gradients, as the backward pass produces them."""
    layered: list[int]
    """Those that are summed over devices already, inside the scan that stacked them."""
    second_pass: bool
    """Whether the model runs forward once more, to find the loss's totals."""


def local_sums(
    loss_fn: Callable[..., Any],
    params: PyTree,
    ctx: Context,
    batch: Batch,
    count: int | None,
    options: Options,
    routes: Routes,
) -> Local:
    """`ctx` has the step's key, and no rows yet."""

    def fn(params: PyTree, data: PyTree, ctx: Context) -> Output:
        # A loss may edit the containers that it is given, so it gets its own.
        out = checked_output(call(loss_fn, params, data, jax.tree.map(lambda x: x, ctx)))
        return out._replace(model_state=checked_state(out.model_state, ctx.model_state))

    accumulate, devices = options.accumulate, lax.axis_size(AXIS)
    parts = accumulate * devices
    setting = Setting(
        options.global_batch, parts, devices * len(batch.mask), count, accumulate, True
    )
    micro = micro_batches(batch, ctx.key, accumulate, bool(options.global_batch))
    partial, micro = prepare(fn, params, ctx, micro, setting)
    last = last_of(micro)
    args = last.args(params, ctx)
    loss = trace_loss(partial, args, last.part, "metrics")
    late, second_pass = objective.late_term(loss, params), False
    if late is None:
        early = objective.plan_early(loss, args, last.part)
        known = _early_totals(loss, early, params, ctx, micro) if accumulate > 1 else None
        loss = objective.with_objective(loss, early, known, args, last.part)
        second_pass = accumulate > 1 and early.runs_model
    tables = follow_tables(loss, options.sparse, (*args, last.part), accumulate)
    # A power of two near the total weight keeps half-precision gradients at their one-device size,
    # where those of the plain sum would overflow. It changes no bit otherwise.
    terms = max(len(last.part.mask), loss.shapes.raw.loss.size) * parts
    scale = float(1 << (terms - 1).bit_length())

    @jax.jit  # Traced once, for the loop and for the micro-batch after it.
    def one(
        params: PyTree, ctx: Context, micro: MicroBatch
    ) -> tuple[tuple[Sums, Extremes], PyTree]:
        grads, results = _gradient(loss, tables, late, scale, *micro.args(params, ctx), micro.part)
        state = _next_state(loss, results.model_state, ctx.model_state, micro.part.mask)
        return _sorted_out(loss, params, grads, results, micro.part.mask), state

    jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(params, ctx, last)
    sums = jax.tree.leaves(shapes[0][0], is_sparse)
    # A `SparseRows` is two of the jaxpr's results.
    starts = np.cumsum([0, *(len(jax.tree.leaves(x)) for x in sums)]).tolist()
    dense = {starts[n]: n for n, x in enumerate(sums) if not is_sparse(x)}
    end = len(jax.tree.leaves(shapes[0]))
    made, leaves = origins(jaxpr), len(jax.tree.leaves(params))
    order = sorted(range(leaves), key=lambda n: made[starts[n]].time)
    stacks = {
        i: stack
        for i, n in dense.items()
        if (stack := made[i].stack) and leaves_by_layer(routes, n, sums[n])
    }

    def flat(state: PyTree, micro: MicroBatch) -> tuple[list[jax.Array], PyTree]:
        sums, state = one(params, _seeing(loss, ctx, state), micro)
        return jax.tree.leaves(sums), state

    # No gradient leaves a loop before it ends, so the last micro-batch runs after the loop.
    looped = accumulate - 1 if routes.several or accumulate == 1 else accumulate
    totals: dict[int, jax.Array] = {}
    state = ctx.model_state
    if looped:
        zeros = {i: jnp.zeros(sums[n].shape, sums[n].dtype) for i, n in dense.items()}
        totals, state = _scan(flat, zeros, state, jax.tree.map(lambda x: x[:looped], micro))
    if looped < accumulate:
        results = run_with_layers(
            jaxpr,
            jax.tree.leaves((params, _seeing(loss, ctx, state), last)),
            stacks,
            {i: x for i, x in totals.items() if i in dense},
            lambda i, layer: send_layer(routes, dense[i], layer),
        )
        state = jax.tree.structure(shapes[1]).unflatten(results[end:])
        totals = {
            i: x if i in dense or not looped else jnp.concatenate([totals[i], x])
            for i, x in enumerate(results[:end])
        }
    whole, extremes = jax.tree.structure(shapes[0]).unflatten(totals[i] for i in range(end))
    late = None if parts == 1 else late  # One part has divided by its own weight.
    layered = [dense[i] for i in stacks]
    return Local(
        whole, extremes, state, late, scale, loss, args[2], tables, order, layered, second_pass
    )


def _seeing(loss: TracedLoss, ctx: Context, state: PyTree) -> Context:
    """The context of a micro-batch that follows one which returned `state`."""
    threads = loss.fn.setting.threads_state
    return dataclasses.replace(ctx, model_state=state) if threads else ctx


def _next_state(loss: TracedLoss, new: PyTree, old: PyTree, mask: jax.Array) -> PyTree:
    """What only this device's rows decide must not move when it has none."""
    if loss.fn.setting.global_batch:
        return new
    return jax.tree.map(
        lambda new, old, varies: jnp.where(mask.any(), new, old) if varies else new,
        new,
        old,
        loss.state_varies,
    )


def _early_totals(
    loss: TracedLoss, early: objective.Early, params: PyTree, ctx: Context, micro: MicroBatch
) -> PyTree:
    def terms(state: PyTree, own: MicroBatch) -> tuple[PyTree, PyTree]:
        args = own.args(params, _seeing(loss, ctx, state))
        found, new = objective.needed_terms(loss, early, args, own.part)
        return _next_state(loss, new, state, own.part.mask), found

    stacked = lax.scan(terms, ctx.model_state, micro)[1] if early.needed else {}
    return lax.stop_gradient(objective.combine(loss, stacked))


def _sorted_out(
    loss: TracedLoss, params: PyTree, grads: PyTree, results: Results, mask: jax.Array
) -> tuple[Sums, Extremes]:
    leaves, structure = jax.tree.flatten(grads, is_sparse)
    overwrites = {n: leaves[n][None] for n in (overwritten(params) if loss.fn.plan else ())}
    grads = structure.unflatten(
        jnp.zeros_like(x) if n in overwrites else x for n, x in enumerate(leaves)
    )
    terms = {n: term.value for n, term in results.terms.items()}
    extremes = {n: terms.pop(n)[None] for n in list(terms) if objective.op_of(loss, n) != "sum"}
    sums = Sums(grads, results.loss, results.metrics, mask.sum(dtype=jnp.float32), terms)
    return sums, Extremes(extremes, overwrites)


def _scan(
    one: Callable[[PyTree, Any], tuple[list[jax.Array], PyTree]],
    zeros: dict[int, jax.Array],
    state: PyTree,
    micro: Any,
) -> tuple[dict[int, jax.Array], PyTree]:
    """Adds up `one` over the micro-batches. Results not in `zeros` are put end to end instead."""

    def add(carry: tuple[dict[int, Any], PyTree], micro: Any) -> tuple[Any, dict[int, Any]]:
        sums, state = one(carry[1], micro)
        own = dict(enumerate(sums))
        return ({i: total + own.pop(i) for i, total in carry[0].items()}, state), own

    (totals, state), rows = lax.scan(add, (zeros, state), micro)
    return totals | jax.tree.map(lambda x: lax.collapse(x, 0, 2), rows), state


def _gradient(
    loss: TracedLoss, tables: Tables, late: int | None, scale: float, *args: PyTree
) -> tuple[PyTree, Results]:
    alone = loss.fn.setting.parts == 1
    narrow = late is not None and not alone and objective.uses_float16(loss)

    def divisor(results: Any) -> Any:
        if alone:
            return results.loss.weight
        if not narrow:
            return scale
        # float16's range is too small for a guess: the real weight decides.
        weight = lax.stop_gradient(abs(results.loss.weight))
        weight = lax.pmax(weight, AXIS) if loss.couples else weight  # Cotangents cross devices.
        return jnp.ldexp(1.0, jnp.frexp(weight)[1])

    def target(results: Any) -> jax.Array:
        if late is None:
            return results.objective
        term = results.loss.total if late == objective.LOSS else results.terms[late].value.sum()
        return term / divisor(results)

    grads, results = differentiate(loss, tables, target, *args)

    def widened(x: jax.Array) -> jax.Array:
        x = x.astype(wide(x.dtype))
        return x * (divisor(results) / scale) if narrow else x

    grads = jax.tree.map(lambda g: map_values(widened, g), grads, is_leaf=is_sparse)
    if results.loss and loss.shapes.raw.loss.ndim == 0 and loss.weighted:
        # The user's own mean over no tokens is 0/0, whose gradient is NaN even at weight zero.
        counts = results.loss.weight != 0
        grads = jax.tree.map(lambda g: jnp.where(counts | jnp.isfinite(g), g, 0), grads)
    return grads, results
