"""One device's sums over its micro-batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.plan import wide
from dpjax._collectives.sparse import is_sparse, map_values
from dpjax._data.batch import Batch
from dpjax._data.rows import repeat_to
from dpjax._train.backward import origins, run_with_layers
from dpjax._train.jaxprs import equations
from dpjax._train.loss import Results, TracedLoss, trace_loss
from dpjax._train.objective import Context, Mean
from dpjax._train.options import Options
from dpjax._train.sending import Routes, leaves_by_layer, send_layer
from dpjax._train.tables import Tables, differentiate, follow_tables
from dpjax._trees import PyTree
from dpjax._world.join import AXIS


class Sums(NamedTuple):
    """What adds over micro-batches and devices. `grads` is that of `loss.total / scale`."""

    grads: PyTree
    loss: Mean
    metrics: PyTree
    rows: jax.Array


class Local(NamedTuple):
    sums: Sums
    model_state: PyTree
    scale: float | None
    """None if the gradient is already that of the mean."""
    loss: TracedLoss
    tables: Tables
    order: list[int]
    """The positions of the gradients, as the backward pass produces them."""
    layered: list[int]
    """Those that are summed over devices already, inside the scan that stacked them."""


def local_sums(
    loss_fn: Callable[..., Any],
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    batch: Batch,
    options: Options,
    routes: Routes,
) -> Local:
    accumulate = options.accumulate
    rows = -(-len(batch.mask) // accumulate)
    data = jax.tree.map(lambda x: _split(x, accumulate, rows), batch.data)
    masks = jnp.pad(batch.mask, (0, accumulate * rows - len(batch.mask))).reshape(accumulate, rows)
    key = jax.random.fold_in(key, lax.axis_index(AXIS))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(accumulate))
    micro = (data, masks, keys)
    last = jax.tree.map(lambda x: x[-1], micro)
    args = params, last[0], Context(last[2], model_state, last[1])
    loss = trace_loss(loss_fn, *args)
    tables = follow_tables(loss, options.sparse, args, accumulate)
    # A power of two near the total weight keeps half-precision gradients at their one-device size,
    # where those of the plain sum would overflow. It changes no bit otherwise.
    parts = accumulate * lax.axis_size(AXIS)
    terms = max(rows, loss.shapes.raw_loss.size) * parts
    scale = float(1 << (terms - 1).bit_length()) if parts > 1 else None

    @jax.jit  # Traced once, for the loop and for the micro-batch after it.
    def one(params: PyTree, state: PyTree, micro: Any) -> tuple[Sums, PyTree]:
        data, mask, key = micro
        grads, results = _gradient(loss, tables, scale, params, data, Context(key, state, mask))
        # What only this device's rows decide must not move when it has none.
        state = jax.tree.map(
            lambda new, old, varies: jnp.where(mask.any(), new, old) if varies else new,
            results.model_state,
            state,
            loss.state_varies,
        )
        return Sums(grads, results.loss, results.metrics, mask.sum(dtype=jnp.float32)), state

    jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(params, model_state, last)
    sums = jax.tree.leaves(shapes[0], is_sparse)
    # A `SparseRows` is two of the jaxpr's results.
    starts = np.cumsum([0, *(len(jax.tree.leaves(x)) for x in sums)]).tolist()
    dense = {starts[n]: n for n, x in enumerate(sums) if not is_sparse(x)}
    made = origins(jaxpr)
    order = sorted(range(len(jax.tree.leaves(params))), key=lambda n: made[starts[n]].time)
    stacks = {
        i: stack
        for i, n in dense.items()
        if (stack := made[i].stack) and leaves_by_layer(routes, n, sums[n])
    }

    def flat(state: PyTree, micro: Any) -> tuple[list[jax.Array], PyTree]:
        sums, state = one(params, state, micro)
        return jax.tree.leaves(sums), state

    # No gradient leaves a loop before it ends, so the last micro-batch runs after the loop.
    looped = accumulate - 1 if routes.several or accumulate == 1 else accumulate
    totals: dict[int, jax.Array] = {}
    state = model_state
    if looped:
        zeros = {i: jnp.zeros(sums[n].shape, sums[n].dtype) for i, n in dense.items()}
        totals, state = _scan(flat, zeros, state, jax.tree.map(lambda x: x[:looped], micro))
    if looped < accumulate:
        results = run_with_layers(
            jaxpr,
            jax.tree.leaves((params, state, last)),
            stacks,
            {i: x for i, x in totals.items() if i in dense},
            lambda i, layer: send_layer(routes, dense[i], layer),
        )
        state = jax.tree.structure(shapes[1]).unflatten(results[starts[-1] :])
        totals = {
            i: x if i in dense or not looped else jnp.concatenate([totals[i], x])
            for i, x in enumerate(results[: starts[-1]])
        }
    whole = jax.tree.structure(shapes[0]).unflatten(totals[i] for i in range(starts[-1]))
    return Local(whole, state, scale, loss, tables, order, [dense[i] for i in stacks])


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


def _split(x: jax.Array, accumulate: int, rows: int) -> jax.Array:
    return repeat_to(x, accumulate * rows).reshape(accumulate, rows, *x.shape[1:])


def _gradient(
    loss: TracedLoss, tables: Tables, scale: float | None, *args: PyTree
) -> tuple[PyTree, Results]:
    results_of = (v.aval for eqn in equations(loss.jaxpr) for v in eqn.outvars)
    narrow = any(getattr(aval, "dtype", None) == jnp.float16 for aval in results_of)

    def divisor(results: Results) -> Any:
        if scale is None:
            return results.loss.weight
        if not narrow:
            return scale
        # float16's range is too small for a guess: the real weight decides.
        weight = lax.stop_gradient(abs(results.loss.weight))
        weight = lax.pmax(weight, AXIS) if loss.couples else weight  # Cotangents cross devices.
        return jnp.ldexp(1.0, jnp.frexp(weight)[1])

    grads, results = differentiate(loss, tables, lambda r: r.loss.total / divisor(r), *args)

    def widened(x: jax.Array) -> jax.Array:
        x = x.astype(wide(x.dtype))
        return x * (divisor(results) / scale) if narrow and scale else x

    grads = jax.tree.map(lambda g: map_values(widened, g), grads, is_leaf=is_sparse)
    if loss.shapes.raw_loss.ndim == 0 and loss.weighted:
        # The user's own mean over no tokens is 0/0, whose gradient is NaN even at weight zero.
        counts = results.loss.weight != 0
        grads = jax.tree.map(lambda g: jnp.where(counts | jnp.isfinite(g), g, 0), grads)
    return grads, results
