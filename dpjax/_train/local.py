"""One device's sums over its micro-batches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.plan import wide
from dpjax._collectives.sparse import is_sparse, map_values
from dpjax._data.batch import Batch
from dpjax._data.rows import repeat_to
from dpjax._train.jaxprs import equations
from dpjax._train.loss import Results, TracedLoss, trace_loss
from dpjax._train.objective import Context, Mean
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


def local_sums(
    loss_fn: Callable[..., Any],
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    batch: Batch,
    accumulate: int,
    sparse: Sequence[str],
) -> Local:
    rows = -(-len(batch.mask) // accumulate)
    data = jax.tree.map(lambda x: _split(x, accumulate, rows), batch.data)
    masks = jnp.pad(batch.mask, (0, accumulate * rows - len(batch.mask))).reshape(accumulate, rows)
    key = jax.random.fold_in(key, lax.axis_index(AXIS))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(accumulate))
    micro = (data, masks, keys)
    first = jax.tree.map(lambda x: x[0], micro)
    args = params, first[0], Context(first[2], model_state, first[1])
    loss = trace_loss(loss_fn, *args)
    tables = follow_tables(loss, sparse, args, accumulate)
    # A power of two near the total weight keeps half-precision gradients at their one-device size,
    # where those of the plain sum would overflow. It changes no bit otherwise.
    parts = accumulate * lax.axis_size(AXIS)
    terms = max(rows, loss.shapes.raw_loss.size) * parts
    scale = float(1 << (terms - 1).bit_length()) if parts > 1 else None

    def one(state: PyTree, micro: tuple[PyTree, jax.Array, jax.Array]) -> tuple[Sums, PyTree]:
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

    sums, state = one(model_state, first) if accumulate == 1 else _scan(one, model_state, micro)
    return Local(sums, state, scale, loss, tables)


def _scan(
    one: Callable[[PyTree, Any], tuple[Sums, PyTree]], state: PyTree, micro: Any
) -> tuple[Sums, PyTree]:
    """Adds up `one` over the micro-batches. Sparse rows are put end to end instead."""
    one = jax.jit(one, inline=True)  # Traced once, for its shapes and for the loop.
    shapes = jax.eval_shape(one, state, jax.tree.map(lambda x: x[0], micro))[0]
    parts, structure = jax.tree.flatten(shapes, is_sparse)

    def add(carry: tuple[dict[int, Any], PyTree], micro: Any) -> tuple[Any, dict[int, Any]]:
        sums, state = one(carry[1], micro)
        own = dict(enumerate(jax.tree.leaves(sums, is_sparse)))
        return ({i: total + own.pop(i) for i, total in carry[0].items()}, state), own

    zeros = {i: jnp.zeros(x.shape, x.dtype) for i, x in enumerate(parts) if not is_sparse(x)}
    (totals, state), rows = lax.scan(add, (zeros, state), micro)
    totals |= jax.tree.map(lambda x: lax.collapse(x, 0, 2), rows)
    return structure.unflatten(totals[i] for i in range(len(parts))), state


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
    factor = 1 if scale is None else divisor(results) / scale
    grads = jax.tree.map(
        lambda g: map_values(lambda x: x.astype(wide(x.dtype)) * factor, g),
        grads,
        is_leaf=is_sparse,
    )
    if loss.shapes.raw_loss.ndim == 0 and loss.weighted:
        # The user's own mean over no tokens is 0/0, whose gradient is NaN even at weight zero.
        counts = results.loss.weight != 0
        grads = jax.tree.map(lambda g: jnp.where(counts | jnp.isfinite(g), g, 0), grads)
    return grads, results
