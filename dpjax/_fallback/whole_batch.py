"""A function on the real rows of the global batch, as one array that XLA's partitioner splits.

Nothing is rewritten, so this is exact for any code. The number of real rows is a shape here, so
each number has a program of its own.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from dpjax._core.errors import Refusal
from dpjax._core.per_row import PER_ROW, Rows, take_out
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree
from dpjax._data.batch import Batch
from dpjax._loss.means import Mean, constant_weight, weighted_sum
from dpjax._loss.micro_batches import row_keys
from dpjax._loss.traces import Args, Function, with_rows
from dpjax._loss.types import Context, Output, is_pair

_GUESSED = "guessed"
"""What `has_rows` gives in place of True when it can only guess.

The function then works on one batch size only, and the array is that long.
"""


class RealRows(NamedTuple):
    """Where the real rows are in a padded batch."""

    mask: jax.Array
    count: int  # type: ignore[assignment]
    """The number of real rows that the program was traced for.

    A batch without any runs on its padding.
    """

    @property
    def positions(self) -> jax.Array:
        return jnp.flatnonzero(self.mask, size=self.count)

    def take(self, x: jax.Array) -> jax.Array:
        own = x if self.count == len(self.mask) else x[self.positions]
        return lax.with_sharding_constraint(own, P(AXIS))

    def padded(self, x: jax.Array) -> jax.Array:
        """The inverse of `take`, with zeros for the padding."""
        return jnp.zeros((len(self.mask), *x.shape[1:]), x.dtype).at[self.positions].set(x)

    def places_in(self, stored: jax.Array) -> jax.Array:
        """Which of the `PerRow` values in a model state belong to the real rows."""
        return self.positions if len(stored) == len(self.mask) else jnp.arange(self.count)


def arguments(params: PyTree, batch: Batch, ctx: Context, real: RealRows, keys: Any = None) -> Args:
    """What one device would give the function. `keys` replaces the usual `ctx.row_keys`."""
    shared, stored = take_out(ctx.model_state, "model_state")
    carried = {name: x[real.places_in(x)] for name, x in stored.items()}
    keys = row_keys(ctx.key, jnp.arange(real.count)) if keys is None else keys
    own: Any = {"model_state": shared, "mask": jnp.ones(real.count, bool), "row_keys": keys}
    return params, (jax.tree.map(real.take, batch.data), carried), dataclasses.replace(ctx, **own)


def with_carried(stored: Rows, new: Rows, real: RealRows) -> Rows:
    """`stored`, with the `new` values of the real rows."""
    written = {name: x.at[real.places_in(x)].set(new[name]) for name, x in stored.items()}
    return {name: jnp.where(real.mask.any(), written[name], x) for name, x in stored.items()}


def has_rows(fn: Function, args: Args, out: Output) -> Output:
    """For each array in `out`, whether it has values for each row, and so is to be averaged.

    A first axis may be as long as the batch by chance, so a second trace tells, if there is one.
    """
    count, out = len(args[2].mask), out._replace(model_state=None)
    if not any(x.ndim for x in jax.tree.leaves(out)) and count > 1:
        return jax.tree.map(lambda _: False, out)

    def resized(rows: int, x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype)

    for rows in (2 * count, count + 1):
        try:
            other = jax.eval_shape(fn, *with_rows(functools.partial(resized, rows), args))
            other = other._replace(model_state=None)
            return jax.tree.map(lambda a, b: a.shape != b.shape, out, other)
        except Exception:  # It was written for one batch size.
            continue
    return jax.tree.map(lambda x: _GUESSED if x.shape[:1] == (count,) else False, out)


def check_one_for_each_row(named: Rows, per_row: PyTree, count: int) -> None:
    for (name, x), grows in zip(named.items(), jax.tree.leaves(per_row), strict=True):
        if x.shape[:1] != (count,) or not grows:
            raise Refusal(
                f"{name} has shape {x.shape} on {count} rows, and its first axis does not follow "
                "their number. Return one value for each row, along the first axis."
            )


def loss_sum(out: Output) -> Mean:
    weight = None if out.weight is None else constant_weight(out.weight)
    return weighted_sum(out.loss, weight)


def means_and_others(out: Output, per_row: Output, count: int) -> tuple[PyTree, PyTree]:
    """A `Mean` for each metric with rows, and the others as they are. None fills the gaps."""
    if out.loss is not None and out.loss.ndim and not per_row.loss:
        check_one_for_each_row({"the loss": out.loss}, False, count)
    listed = out.metrics.get(PER_ROW, {})
    check_one_for_each_row(dict(sorted(listed.items())), per_row.metrics.get(PER_ROW), count)

    def mean(path: Any, x: Any, grows: Any) -> Mean | None:
        if is_pair(x):
            return weighted_sum(*x) if x[0].ndim or grows[0] else None
        like_loss = out.loss is not None and x.shape == out.loss.shape
        if grows == _GUESSED and not like_loss:
            raise Refusal(
                f"metrics{jax.tree_util.keystr(path)} has {count} entries, and the function works "
                f"only on {count} rows, so dpjax cannot tell whether to average it. Write the "
                "function for any number of rows, or return a scalar or (values, weight)."
            )
        return weighted_sum(x, out.weight if like_loss else None) if grows else None

    metrics, grows = (
        {k: x for k, x in own.metrics.items() if k != PER_ROW} for own in (out, per_row)
    )
    means = jax.tree.map_with_path(mean, metrics, grows, is_leaf=is_pair)
    others = jax.tree.map(lambda x, own: None if own else x, metrics, means, is_leaf=is_pair)
    return means, others
