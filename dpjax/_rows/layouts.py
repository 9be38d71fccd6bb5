"""Where the rows are after one operation, read from its shapes at several row counts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import shape_of
from dpjax._rows.facts import Fact, RowAxis
from dpjax._rows.rules.dimensions import AxisLabels, axis_labels
from dpjax._rows.rules.kernels import kernel_labels

Shapes = tuple[tuple[int, ...], ...]
"""One value's shape in each trace."""
Eqns = Sequence[core.JaxprEqn]

EVERY_COMPONENT = (-1,)
"""As `Fact.own_index`: all entries hold the row's position."""
_BROADCASTING = primitives.ELEMENTWISE | primitives.RANDOM | primitives.CALLBACKS
"""An operand of theirs may have one entry for all rows."""


class Split(NamedTuple):
    """A way to do an operation on a part of the rows."""

    operands: list[RowAxis | None]
    results: list[RowAxis | None]
    op: str | None = None
    """If the rows are reduced, how the parts combine."""


def operand_shapes(eqns: Eqns) -> list[Shapes]:
    return [tuple(map(shape_of, atoms)) for atoms in zip(*(e.invars for e in eqns), strict=True)]


def result_shapes(eqns: Eqns) -> list[Shapes]:
    return [tuple(map(shape_of, atoms)) for atoms in zip(*(e.outvars for e in eqns), strict=True)]


def growing(shapes: Shapes) -> list[int]:
    """The axes whose length depends on the number of rows."""
    return [d for d, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1]


def grows_beside(shapes: Shapes, rows: RowAxis | None) -> bool:
    return len(growing(shapes)) > (rows is not None)


def per_row(lengths: Sequence[int], sizes: Sequence[int], inner: int | None = 1) -> int | None:
    """How many blocks of `inner` entries for each row make up each of `lengths`, if any do."""
    blocks = lengths[0] // (sizes[0] * (inner or 1))
    fits = all(x == blocks * n * (inner or 1) for x, n in zip(lengths, sizes, strict=True))
    return blocks if fits else None


def by_shape(shapes: Shapes, sizes: Sequence[int]) -> RowAxis | None:
    """The first axis that is a multiple of the rows, read with each row's entries together."""
    for axis in growing(shapes):
        if inner := per_row([shape[axis] for shape in shapes], sizes):
            return RowAxis(axis, inner)
    return None


def fits(rows: RowAxis | None, wanted: RowAxis | None) -> bool:
    """Whether a value that is split by `rows` is split as `wanted`."""
    return rows == wanted or bool(rows and wanted and rows == (wanted.axis, None))


def split_of(eqns: Eqns, facts: Sequence[Fact], sizes: Sequence[int]) -> Split | None:
    """The best way, or None if the operation needs all rows at once."""
    if eqns[0].primitive is lax.reshape_p:
        rows = _reshaped(eqns, facts[0].rows, sizes)
        return rows and Split([facts[0].rows, *[None] * (len(facts) - 1)], [rows])
    labels = axis_labels(eqns[0]) or kernel_labels(eqns)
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


def _along(
    eqns: Eqns, labels: AxisLabels, label: Any, inner: int | None, sizes: Sequence[int]
) -> Split | None:
    if label is None:
        return None
    primitive, params = eqns[0].primitive, eqns[0].params
    broadcasts = primitive.name in _BROADCASTING
    layouts: list[RowAxis | None] = []
    everything = operand_shapes(eqns) + result_shapes(eqns)
    for own, shapes in zip(labels.operands + labels.results, everything, strict=True):
        axis = own.index(label) if label in own else None
        lengths = [] if axis is None else [shape[axis] for shape in shapes]
        if axis is None or (broadcasts and set(lengths) == {1}):
            layouts.append(None)
        elif per_row(lengths, sizes, inner):
            layouts.append(RowAxis(axis, inner))
        else:
            return None
    operands, results = layouts[: len(labels.operands)], layouts[len(labels.operands) :]
    if primitive is lax.concatenate_p and inner is None and label == params["dimension"]:
        # Zeros and ones put end to end are no longer the same all along.
        common = math.gcd(*(shapes[0][label] // sizes[0] for shapes in everything))
        return _along(eqns, labels, label, common, sizes)
    if primitive is lax.slice_p and not _slices_blocks(eqns, operands[0], sizes):
        return None
    if any(results) and all(rows or i in labels.shared for i, rows in enumerate(results)):
        return Split(operands, results)
    return Split(operands, results, labels.op) if labels.op and not any(results) else None


def _slices_blocks(eqns: Eqns, rows: Any, sizes: Sequence[int]) -> bool:
    """As `z[n:]` does after two batches of n rows were concatenated."""
    starts = list(zip(*(eqn.params["start_indices"] for eqn in eqns), strict=True))
    strides = eqns[0].params["strides"]
    return (
        per_row(starts.pop(rows.axis), sizes, rows.inner) is not None
        and all(len(set(others)) == 1 for others in starts)
        and (not strides or strides[rows.axis] == 1)
    )


def _reshaped(eqns: Eqns, rows: RowAxis | None, sizes: Sequence[int]) -> RowAxis | None:
    (before, *_), (after,) = operand_shapes(eqns), result_shapes(eqns)
    if rows is None:
        return None
    if rows.inner is None:
        entries = before[0][rows.axis] // sizes[0]
        readings = (RowAxis(rows.axis, d) for d in range(entries, 0, -1) if entries % d == 0)
        found = next(filter(None, (_reshaped(eqns, own, sizes) for own in readings)), None)
        # Merged with another axis, along which the values may differ, it has one reading only.
        merges = found and after[0][found.axis] > before[0][rows.axis]
        return found and (found if merges else RowAxis(found.axis, None))
    order = list(eqns[0].params["dimensions"] or range(len(before[0])))
    later = order[order.index(rows.axis) + 1 :]
    # In memory, consecutive rows are this many entries apart, before and after.
    strides = [(rows.inner or 1) * math.prod(shape[d] for d in later) for shape in before]
    for axis in growing(after):
        steps = [math.prod(shape[axis + 1 :]) for shape in after]
        inner = strides[0] // steps[0] if steps[0] else 0
        same = all(stride == inner * step for stride, step in zip(strides, steps, strict=True))
        if inner and same and per_row([shape[axis] for shape in after], sizes, inner):
            return RowAxis(axis, inner)
    return None


def components(eqns: Eqns, indices: Fact) -> tuple[int, ...]:
    """The entries of a gather's or scatter's index vectors that are rows' own positions."""
    every = tuple(range(shape_of(eqns[0].invars[1])[-1]))
    return every if indices.own_index == EVERY_COMPONENT else indices.own_index


def own_component(eqns: Eqns, facts: Sequence[Fact]) -> int | None:
    """The entry of the index vectors by which each row picks itself, as in `x[arange(n), y]`."""
    if eqns[0].primitive is not lax.gather_p and eqns[0].primitive.name not in primitives.SCATTERS:
        return None
    array, indices = facts[:2]
    if not (array.rows and indices.rows and indices.own_index):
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


def kept_index(eqns: Eqns, facts: Sequence[Fact], split: Split) -> tuple[int, ...]:
    """The `own_index` of the result, for the operations that JAX builds index vectors with."""
    eqn, rows = eqns[0], split.results[0]
    shape = shape_of(eqn.outvars[0])
    if not rows or not all(map(fits, (fact.rows for fact in facts), split.operands)):
        return ()
    if eqn.primitive is lax.convert_element_type_p:
        return facts[0].own_index if eqn.params["new_dtype"].kind in "iu" else ()
    reshapes = eqn.primitive in (lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p)
    if reshapes and facts[0].own_index == EVERY_COMPONENT:
        same = shape[rows.axis] == shape_of(eqn.invars[0])[facts[0].rows.axis]  # type: ignore[union-attr]
        return EVERY_COMPONENT if same and not grows_beside(result_shapes(eqns)[0], rows) else ()
    stacks = eqn.primitive is lax.concatenate_p and eqn.params["dimension"] == len(shape) - 1
    if stacks and rows.axis != len(shape) - 1 and len(facts) == shape[-1]:
        return tuple(i for i, fact in enumerate(facts) if fact.own_index)
    return ()
