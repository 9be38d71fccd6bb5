"""Where the batch axis is after one operation, read from its shapes at several row counts."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.placement import Split
from dpjax._jaxpr.atoms import atoms_of, is_kind, shape_of
from dpjax._jaxpr.axes import AxisLabels, growing
from dpjax._jaxpr.primitives import Trait, axis_labels, has
from dpjax._partition.rows.facts import Fact
from dpjax._partition.rows.rowwise import declared_labels, declared_operands
from dpjax._partition.strategies import Strategy, along

Shapes = tuple[tuple[int, ...], ...]
"""One value's shape in each trace."""
Eqns = Sequence[core.JaxprEqn]

EVERY_COMPONENT = (-1,)
"""As `Fact.own_positions`, this says that all entries hold the row's position."""


def operand_shapes(eqns: Eqns) -> list[Shapes]:
    return [tuple(map(shape_of, atoms)) for atoms in zip(*(e.invars for e in eqns), strict=True)]


def result_shapes(eqns: Eqns) -> list[Shapes]:
    return [tuple(map(shape_of, atoms)) for atoms in zip(*(e.outvars for e in eqns), strict=True)]


def grows_beside(shapes: Shapes, rows: Split | None) -> bool:
    return len(growing(shapes)) > (rows is not None)


def per_row(lengths: Sequence[int], sizes: Sequence[int], inner: int | None = 1) -> int | None:
    """The number k for which each of `lengths` is k · `inner` · its number of rows, or None."""
    blocks = lengths[0] // (sizes[0] * (inner or 1))
    fits = all(x == blocks * n * (inner or 1) for x, n in zip(lengths, sizes, strict=True))
    return blocks if fits else None


def by_shape(shapes: Shapes, sizes: Sequence[int]) -> Split | None:
    """The first axis that is a multiple of the rows, read with each row's entries together."""
    for axis in growing(shapes):
        if inner := per_row([shape[axis] for shape in shapes], sizes):
            return Split(axis, inner)
    return None


def fits(rows: Split | None, wanted: Split | None) -> bool:
    """Whether a value that is split by `rows` is split as `wanted`."""
    return rows == wanted or bool(rows and wanted and rows == Split(wanted.axis, None))


def strategy_of(eqns: Eqns, facts: Sequence[Fact], sizes: Sequence[int]) -> Strategy | None:
    """The best strategy, or None if the operation needs all rows at once."""
    if eqns[0].primitive is lax.reshape_p:
        rows = _reshaped(eqns, facts[0].rows, sizes)
        return Strategy([facts[0].rows], [rows]) if rows else None
    labels = _labels(eqns)
    if labels is None:
        return None
    choices = [(i, fact.rows) for i, fact in enumerate(facts) if fact.rows]
    if own_component(eqns, facts) is not None:
        array, indices = labels.operands[:2]
        array[facts[0].rows.axis] = indices[facts[1].rows.axis]  # type: ignore[union-attr]
        choices.sort(key=lambda choice: choice[0] != 1)  # Own positions cannot be moved.
    choices.sort(key=lambda choice: choice[1].inner is None)
    splits = (_along(eqns, labels, labels.operands[i][r.axis], r.inner, sizes) for i, r in choices)
    return min(filter(None, splits), key=lambda split: split.op is not None, default=None)


def is_kernel(eqn: core.JaxprEqn) -> bool:
    """Whether the equation runs only on the shapes that it was traced for."""
    return has(eqn, Trait.KERNEL) or declared_operands(eqn) is not None


def _labels(eqns: Eqns) -> AxisLabels | None:
    if declared_operands(eqns[0]) is not None:
        return declared_labels(eqns)
    # A Pallas kernel that was written for its number of rows differs from trace to trace.
    if has(eqns[0], Trait.OPAQUE) and len({str(eqn.params.get("jaxpr")) for eqn in eqns}) > 1:
        return None
    return axis_labels(eqns[0])


def _along(
    eqns: Eqns, labels: AxisLabels, label: Any, inner: int | None, sizes: Sequence[int]
) -> Strategy | None:
    eqn = eqns[0]
    strategy = along(eqns, labels, label, lambda x: bool(per_row(x, sizes, inner)), inner)
    if (
        strategy
        and eqn.primitive is lax.concatenate_p
        and (inner, label) == (None, eqn.params["dimension"])
    ):
        # Zeros and ones put end to end are no longer the same all along.
        common = math.gcd(*(shape_of(v)[label] // sizes[0] for v in atoms_of(eqn)))
        return _along(eqns, labels, label, common, sizes)
    if strategy and eqn.primitive is lax.slice_p:
        return strategy if _slices_blocks(eqns, strategy.operands[0], sizes) else None
    return strategy


def _slices_blocks(eqns: Eqns, rows: Any, sizes: Sequence[int]) -> bool:
    """Whether a slice takes whole blocks of rows, as `z[n:]` does of two concatenated batches."""
    starts = list(zip(*(eqn.params["start_indices"] for eqn in eqns), strict=True))
    strides = eqns[0].params["strides"]
    return (
        per_row(starts.pop(rows.axis), sizes, rows.inner) is not None
        and all(len(set(others)) == 1 for others in starts)
        and (not strides or strides[rows.axis] == 1)
    )


def _reshaped(eqns: Eqns, rows: Split | None, sizes: Sequence[int]) -> Split | None:
    (before, *_), (after,) = operand_shapes(eqns), result_shapes(eqns)
    if rows is None:
        return None
    if rows.inner is None:
        entries = before[0][rows.axis] // sizes[0]
        readings = (Split(rows.axis, d) for d in range(entries, 0, -1) if entries % d == 0)
        found = next(filter(None, (_reshaped(eqns, own, sizes) for own in readings)), None)
        # Merged with another axis, along which the values may differ, it has one reading only.
        merges = found and after[0][found.axis] > before[0][rows.axis]
        return found and (found if merges else Split(found.axis, None))
    order = list(eqns[0].params["dimensions"] or range(len(before[0])))
    later = order[order.index(rows.axis) + 1 :]
    # In memory, consecutive rows are this many entries apart, before and after.
    strides = [(rows.inner or 1) * math.prod(shape[d] for d in later) for shape in before]
    for axis in growing(after):
        steps = [math.prod(shape[axis + 1 :]) for shape in after]
        inner = strides[0] // steps[0] if steps[0] else 0
        same = all(stride == inner * step for stride, step in zip(strides, steps, strict=True))
        if inner and same and per_row([shape[axis] for shape in after], sizes, inner):
            return Split(axis, inner)
    return None


def components(eqns: Eqns, indices: Fact) -> tuple[int, ...]:
    """The entries of a gather's or scatter's index vectors that are rows' own positions."""
    every = tuple(range(shape_of(eqns[0].invars[1])[-1]))
    return every if indices.own_positions == EVERY_COMPONENT else indices.own_positions


def own_component(eqns: Eqns, facts: Sequence[Fact]) -> int | None:
    """The entry of the index vectors by which each row picks itself, as in `x[arange(n), y]`."""
    if eqns[0].primitive is not lax.gather_p and not has(eqns[0], Trait.SCATTERS):
        return None
    array, indices = facts[:2]
    if not (array.rows and indices.rows and indices.own_positions):
        return None
    dims = eqns[0].params["dimension_numbers"]
    if eqns[0].primitive is lax.gather_p:
        indexed, dropped = dims.start_index_map, dims.collapsed_slice_dims
        batch = dims.start_indices_batching_dims
    else:
        indexed, dropped = dims.scatter_dims_to_operand_dims, dims.inserted_window_dims
        batch = dims.scatter_indices_batching_dims
    if indices.rows.axis in batch:  # It runs in step with another axis of the array already.
        return None
    pairs = zip(*operand_shapes(eqns)[:2], strict=True)
    same_length = all(a[array.rows.axis] == b[indices.rows.axis] for a, b in pairs)
    if not (same_length and array.rows.axis in indexed and array.rows.axis in dropped):
        return None
    component = indexed.index(array.rows.axis)
    return component if component in components(eqns, indices) else None


def picks_across_rows(eqns: Eqns, facts: Sequence[Fact]) -> bool:
    """Whether a gather picks from all rows of a similarity matrix, as CLIP's second loss does."""
    eqn, matrix = eqns[0], facts[0]
    if eqn.primitive is not lax.gather_p or not (matrix.rows and matrix.has_whole_batch_axis):
        return False
    dims, fill = eqn.params["dimension_numbers"], eqn.params["fill_value"]
    is_indexed = matrix.rows.axis in {*dims.start_index_map} & {*dims.collapsed_slice_dims}
    # All parts give the fill value for an index out of range, and their results are added.
    adds_up = is_kind(eqn.outvars[0], jnp.floating) and (fill is None or not abs(fill) > 0)
    is_smaller = len(growing(result_shapes(eqns)[0])) < 2
    return is_indexed and adds_up and is_smaller and own_component(eqns, facts) is None


def kept_positions(eqns: Eqns, facts: Sequence[Fact], strategy: Strategy) -> tuple[int, ...]:
    """The `own_positions` of the result, for the operations that JAX builds index vectors with."""
    eqn, rows = eqns[0], strategy.results[0]
    shape = shape_of(eqn.outvars[0])
    if not rows or not all(map(fits, (fact.rows for fact in facts), strategy.operands)):
        return ()
    if eqn.primitive is lax.convert_element_type_p:
        return facts[0].own_positions if eqn.params["new_dtype"].kind in "iu" else ()
    reshapes = eqn.primitive in (lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p)
    if reshapes and facts[0].own_positions == EVERY_COMPONENT:
        same = shape[rows.axis] == shape_of(eqn.invars[0])[facts[0].rows.axis]  # type: ignore[union-attr]
        return EVERY_COMPONENT if same and not grows_beside(result_shapes(eqns)[0], rows) else ()
    stacks = eqn.primitive is lax.concatenate_p and eqn.params["dimension"] == len(shape) - 1
    if stacks and rows.axis != len(shape) - 1 and len(facts) == shape[-1]:
        return tuple(i for i, fact in enumerate(facts) if fact.own_positions)
    return ()
