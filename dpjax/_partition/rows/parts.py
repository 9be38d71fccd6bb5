"""One micro-batch of one device as a part of the global batch, and what it exchanges with the rest.

Gradients follow one convention: the objective is the sum of every part's. A per-row value has its
whole cotangent, and a value that all devices share has a share of it on each.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.all_reduce import gather_by_sum
from dpjax._collectives.sparse_rows import as_row_numbers
from dpjax._collectives.totals import over_devices
from dpjax._core.dtypes import accumulation_dtype, is_inexact, is_key
from dpjax._core.placement import REPLICATED, Partial, Split
from dpjax._core.topology import AXIS
from dpjax._jaxpr.atoms import shape_of
from dpjax._jaxpr.interpret import bind
from dpjax._partition import stages
from dpjax._partition.reshard import neutral, reshard
from dpjax._partition.rows.batch_axis import EVERY_COMPONENT
from dpjax._partition.rows.facts import Fact


class Part(NamedTuple):
    """One micro-batch of one device."""

    mask: jax.Array
    places: jax.Array
    """Each row's position among the real rows of the global batch. Padding has a real row's."""
    number: jax.Array
    """This part's number among all devices' micro-batches."""
    real_rows: jax.Array
    """The number of real rows in the global batch."""
    order: jax.Array | None = None
    """Where the real rows are among all parts' rows, if their number is known when tracing."""


def parts_of(masks: jax.Array) -> Part:
    """This device's parts, stacked, from the masks of its micro-batches.

    This takes a small collective, which JAX drops unless the places or the count are used.
    """
    device, counts = lax.axis_index(AXIS), gather_by_sum(masks.sum(dtype=jnp.int32), AXIS)
    before = jnp.where(jnp.arange(len(counts)) < device, counts, 0).sum(dtype=jnp.int32)
    places = before + jnp.cumsum(masks.ravel(), dtype=jnp.int32).reshape(masks.shape) - 1
    numbers = device * len(masks) + jnp.arange(len(masks), dtype=jnp.int32)
    count = jnp.full(len(masks), counts.sum(dtype=jnp.int32))
    return Part(masks, jnp.maximum(places, 0), numbers, count)


def with_order(parts: Part, count: int) -> Part:
    everyone = lax.all_gather(parts.mask.ravel(), AXIS, tiled=True)
    order = jnp.flatnonzero(everyone, size=count) if count < len(everyone) else jnp.arange(count)
    return parts._replace(order=jnp.broadcast_to(order, (len(parts.mask), count)))


def blocks_of(x: Any, rows: Split, count: int) -> Any:
    """`x` with its row axis as (outer, rows, inner)."""
    before, length, after = x.shape[: rows.axis], x.shape[rows.axis], x.shape[rows.axis + 1 :]
    inner = rows.inner or length // count
    return x.reshape(*before, length // (count * inner), count, inner, *after)


def _take(blocks: Any, rows: Split, which: jax.Array) -> jax.Array:
    taken = blocks.at[(slice(None),) * (rows.axis + 1) + (which,)].get(mode="clip")
    return lax.collapse(taken, rows.axis, rows.axis + 3)


def spread(values: jax.Array, rows: Split, shape: Sequence[int]) -> jax.Array:
    """One value for each row, repeated so that it broadcasts against an array of `shape`."""
    if len(values) == 1:
        return values[0]
    length = shape[rows.axis]
    inner = rows.inner or length // len(values)
    flat = jnp.broadcast_to(values[:, None], (length // (len(values) * inner), len(values), inner))
    return flat.reshape([length if d == rows.axis else 1 for d in range(len(shape))])


def masked(x: Any, rows: Split, mask: jax.Array, op: str = "sum") -> jax.Array:
    """`x` with padding that `op` ignores. Selected, not multiplied: zero times NaN is NaN."""
    return jnp.where(spread(mask, rows, jnp.shape(x)), x, neutral(op, jax.typeof(x).dtype))


def global_positions(x: Any, fact: Fact, part: Part) -> jax.Array:
    """`x`, with its entries at `fact.own_positions` as positions in the global batch.

    They are given as positions among this part's rows.
    """
    assert fact.rows and fact.rows.inner
    x, inner, rows = jnp.asarray(x), fact.rows.inner, len(part.mask)
    outer, place = x // (rows * inner), spread(part.places, fact.rows, x.shape)
    positions = ((outer * part.real_rows + place) * inner + x % inner).astype(x.dtype)
    if fact.own_positions == EVERY_COMPONENT:
        return positions
    return jnp.where(jnp.array([i in fact.own_positions for i in range(x.shape[-1])]), positions, x)


class Term(NamedTuple):
    """One part's reduction over its real rows."""

    value: jax.Array
    ties: jax.Array | None = None
    """For an extreme with a gradient, how many entries reach it and so share the gradient."""
    estimate: jax.Array | None = None
    """For an integer sum, if it was asked for, the sum in floats, which do not wrap."""


@dataclasses.dataclass
class AllParts:
    """The `Peers` of a part. Values that are split or partial are so over all parts."""

    own: Part
    accumulates: bool
    """Whether a device has several parts, so that they can meet only between stages."""
    _wholes: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    """Per-row values and the whole values that they stand for, by the former's id."""
    _broadcasts: dict[int, tuple[Any, Any, list[int]]] = dataclasses.field(default_factory=dict)
    """Whole values that are broadcasts, with their operands and dimensions, by their id."""

    def all_reduce(self, values: list[Any], placements: list[Partial]) -> list[jax.Array]:
        ops = [placement.op for placement in placements]
        if not self.accumulates:
            return over_devices(values, ops)
        pairs = zip(values, ops, strict=True)
        return [stages.total(x if op == "sum" else lax.stop_gradient(x), op) for x, op in pairs]

    def all_gather(self, values: list[Any], placements: list[Split]) -> list[jax.Array]:
        for x, rows in zip(values, placements, strict=True):
            if id(x) not in self._wholes:
                self.remember(x, self._all_rows(x, rows))
        return [self._wholes[id(x)][1] for x in values]

    def own_shard(self, whole: Any, placement: Split) -> jax.Array:
        axis, count = placement.axis, len(self._order)
        if id(whole) not in self._broadcasts:
            blocks = blocks_of(jnp.asarray(whole), placement, count)
            return self.remember(_take(blocks, placement, self.own.places), whole)
        _, x, dims = self._broadcasts[id(whole)]
        if axis in dims and x.shape[dims.index(axis)] > 1:
            x = self.own_shard(x, Split(dims.index(axis), placement.inner))
        shape = list(whole.shape)
        shape[axis] = shape[axis] // count * len(self.own.mask)
        return self.remember(lax.broadcast_in_dim(x, shape, dims), whole)

    def broadcast(self, x: Any, shape: Sequence[int], dims: Sequence[int]) -> jax.Array:
        """A whole value, whose shards are made from `x` so that it need never be stored."""
        whole = lax.broadcast_in_dim(x, shape, dims)
        self._broadcasts[id(whole)] = whole, x, list(dims)
        return whole

    def remember(self, own: jax.Array, whole: Any) -> jax.Array:
        """Returns `own`, and records `whole` as its all-gather, which then costs nothing."""
        self._wholes[id(own)] = own, whole
        return own

    def picked(self, eqn: core.JaxprEqn, x: jax.Array, rows: Split, indices: Any) -> jax.Array:
        """The whole result of a gather from `x`. Each part adds the entries that it has."""
        length, own = shape_of(eqn.invars[0])[rows.axis], x.shape[rows.axis]
        positions = self.own_shard(jnp.arange(length), Split(0, rows.inner))
        positions = jnp.where(spread(self.own.mask, Split(0, rows.inner), [own]), positions, length)
        # The rows of other parts are looked up in a row of zeros, after this part's own.
        places = jnp.full(length, own).at[positions].set(jnp.arange(own), mode="drop")
        x = jnp.pad(x, [(0, int(d == rows.axis)) for d in range(x.ndim)])
        component = eqn.params["dimension_numbers"].start_index_map.index(rows.axis)
        indices = as_row_numbers(jnp.asarray(indices), -1, max(shape_of(eqn.invars[0])))
        wanted = indices[..., component]
        local = places[jnp.clip(wanted, 0, length - 1)]
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            local = jnp.where((wanted < 0) | (wanted >= length), -1, local)
        promises = {"unique_indices": False, "indices_are_sorted": False}
        operands = [x, indices.at[..., component].set(local)]
        (term,) = bind(eqn.replace(params=eqn.params | promises), operands)
        return self.summed(term.astype(accumulation_dtype(term.dtype))).astype(term.dtype)

    def is_first(self) -> jax.Array:
        return self.own.number == 0

    @property
    def _order(self) -> jax.Array:
        assert self.own.order is not None
        return self.own.order

    def _all_rows(self, x: Any, rows: Split) -> jax.Array:
        """The real rows of all parts, in order."""
        if is_key(x):
            data = self._all_rows(jax.random.key_data(x), rows)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        # The gradient of a gather is a sum, which half precision would round at every part.
        wide = jnp.asarray(x, accumulation_dtype(x.dtype) if is_inexact(x) else None)
        blocks, axis, count = (
            blocks_of(wide, rows, len(self.own.mask)),
            rows.axis + 1,
            len(self._order),
        )
        if not self.accumulates:
            blocks = lax.all_gather(blocks, AXIS, axis=axis, tiled=True)
            return _take(blocks, rows, self._order).astype(x.dtype)
        # Stages exchange only sums, so each part puts its rows in their places among zeros.
        blocks = blocks.astype(accumulation_dtype(blocks.dtype))  # Booleans cannot be added.
        zeros = jnp.zeros_like(
            blocks, shape=(*blocks.shape[:axis], count, *blocks.shape[axis + 1 :])
        )
        places = jnp.where(self.own.mask, self.own.places, count)
        spaced = zeros.at[(slice(None),) * axis + (places,)].add(blocks, mode="drop")
        gathered = stages.total(spaced, "sum", gathers=True)
        return lax.collapse(gathered, rows.axis, axis + 2).astype(x.dtype)

    def totals(self, terms: Sequence[Term], ops: Sequence[str]) -> list[tuple[jax.Array, Any]]:
        """Each term's total, and for an extreme with a gradient, this part's share of that."""
        terms = [term if term.ties is None else _fixed(term) for term in terms]
        partials, wholes = list(map(Partial, ops)), [REPLICATED] * len(terms)
        totals = reshard([term.value for term in terms], partials, wholes, self)

        def share(term: Term, total: jax.Array) -> jax.Array | None:
            if term.ties is None:
                return None
            ties = jnp.where(term.value == total, term.ties, 0)
            return ties / self.summed(ties)

        return [(total, share(term, total)) for term, total in zip(terms, totals, strict=True)]

    def summed(self, term: jax.Array) -> jax.Array:
        return reshard([term], [Partial()], [REPLICATED], self)[0]

    def with_whole_cotangent(self, x: jax.Array) -> jax.Array:
        """`x`, such that whatever made it sees its whole cotangent, and not this part's share."""

        @jax.custom_vjp
        def identity(x: jax.Array) -> jax.Array:
            return x

        identity.defvjp(lambda x: (x, None), lambda _, cotangent: (self.summed(cotangent),))
        return identity(x)

    def with_shared_cotangent(self, x: jax.Array) -> jax.Array:
        """`x`, whose whole cotangent counts on one part only, and so is a share again."""
        return jnp.where(self.is_first(), x, lax.stop_gradient(x))


def _fixed(term: Term) -> Term:
    """`term` without a gradient, and computed only once.

    Were XLA to compute a term twice, its last bit might differ, and none be the extreme.
    """
    return lax.optimization_barrier(lax.stop_gradient(term))


def carried(value: jax.Array, share: jax.Array) -> jax.Array:
    """What carries a term's share of an extreme's gradient. A term that lost may be infinite."""
    return jnp.where(share > 0, value, 0) * share
