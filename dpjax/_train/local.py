"""One device's sums over its micro-batches. Nothing here communicates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.plan import wide
from dpjax._data.batch import Batch
from dpjax._data.rows import repeat_to
from dpjax._train.loss import Results, TracedLoss, trace_loss
from dpjax._train.objective import Context, Mean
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
    scale: float
    loss: TracedLoss


def local_sums(
    loss_fn: Callable[..., Any],
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    batch: Batch,
    accumulate: int,
) -> Local:
    rows = -(-len(batch.mask) // accumulate)
    data = jax.tree.map(lambda x: _split(x, accumulate, rows), batch.data)
    masks = jnp.pad(batch.mask, (0, accumulate * rows - len(batch.mask))).reshape(accumulate, rows)
    key = jax.random.fold_in(key, lax.axis_index(AXIS))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(accumulate))
    micro = (data, masks, keys)
    first = jax.tree.map(lambda x: x[0], micro)
    loss = trace_loss(loss_fn, params, first[0], Context(first[2], model_state, first[1]))
    # A power of two near the total weight keeps half-precision gradients at their one-device size,
    # where those of the plain sum would overflow. It changes no bit otherwise.
    terms = max(rows, loss.shapes.raw_loss.size) * accumulate * lax.axis_size(AXIS)
    scale = float(1 << (terms - 1).bit_length())

    def one(state: PyTree, micro: tuple[PyTree, jax.Array, jax.Array]) -> tuple[Sums, PyTree]:
        data, mask, key = micro
        grads, results = _gradient(loss, scale, params, data, Context(key, state, mask))
        # What only this device's rows decide must not move when it has none.
        state = jax.tree.map(
            lambda new, old, varies: jnp.where(mask.any(), new, old) if varies else new,
            results.model_state,
            state,
            loss.state_varies,
        )
        return Sums(grads, results.loss, results.metrics, mask.sum(dtype=jnp.float32)), state

    if accumulate == 1:
        return Local(*one(model_state, first), scale, loss)

    def add(carry: tuple[Sums, PyTree], micro: Any) -> tuple[tuple[Sums, PyTree], None]:
        sums, state = one(carry[1], micro)
        return (jax.tree.map(jnp.add, carry[0], sums), state), None

    like = Sums(params, loss.shapes.loss, loss.shapes.metrics, jnp.float32(0))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, wide(x.dtype)), like)
    return Local(*lax.scan(add, (zeros, model_state), micro)[0], scale, loss)


def _split(x: jax.Array, accumulate: int, rows: int) -> jax.Array:
    return repeat_to(x, accumulate * rows).reshape(accumulate, rows, *x.shape[1:])


def _gradient(
    loss: TracedLoss, scale: float, params: PyTree, data: PyTree, ctx: Context
) -> tuple[PyTree, Results]:
    def objective(params: PyTree) -> tuple[jax.Array, Results]:
        results = loss(params, data, ctx)
        return results.loss.total / scale, results

    grads, results = jax.grad(objective, has_aux=True)(params)
    if loss.shapes.raw_loss.ndim == 0:
        # The user's own mean over no tokens is 0/0, whose gradient is NaN even at weight zero.
        counts = results.loss.weight != 0
        grads = jax.tree.map(lambda g: jnp.where(counts | jnp.isfinite(g), g, 0), grads)
    return jax.tree.map(lambda g: g.astype(wide(g.dtype)), grads), results
