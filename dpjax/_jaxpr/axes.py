"""Where each axis of an operation's operands goes, written as `einsum` would write it.

Every axis gets a label. Axes with the same label run in step, so the operation can be done on one
shard of them at a time. A label that the results lack is reduced, which leaves a partial result on
each shard. None marks an axis whose entries are mixed in any other way.

Each function here serves a family of primitives. The table in `primitives.py` says which.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from dpjax._jaxpr.atoms import atoms_of, rank_of, shape_of
from dpjax._runtime.compat import (
    callback_vmaps,
    high_level_params,
    pallas_vmapped_axes,
    partitioning_factors,
)

Labels = list[Hashable]
"""A label for each axis of one array."""


class AxisLabels(NamedTuple):
    operands: list[Labels]
    results: list[Labels]
    op: str | None = None
    """How the partial results of a reduced axis combine, or None if they cannot."""
    shared: tuple[int, ...] = ()
    """The results that read no labelled axis, and so are the same on every shard."""


Axes = Callable[[core.JaxprEqn], AxisLabels | None]


def growing(shapes: Sequence[Sequence[int]]) -> list[int]:
    """The axes whose length differs between one value's `shapes` at several numbers of rows."""
    return [d for d, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1]


def aligned(eqn: core.JaxprEqn, mixed: Iterable[int] = ()) -> AxisLabels:
    """Labels for an operation in which axis i of every operand and result is the same axis.

    The axes in `mixed` get None.
    """
    mixed = set(mixed)

    def labels(atoms: Iterable[Any]) -> list[Labels]:
        return [[None if d in mixed else d for d in range(rank_of(v))] for v in atoms]

    return AxisLabels(labels(eqn.invars), labels(eqn.outvars))


def along(param: str) -> Axes:
    """The rule for an operation that mixes entries along the axes in its parameter `param`."""

    def labels(eqn: core.JaxprEqn) -> AxisLabels:
        axes = eqn.params.get(param, -1)
        axes = axes if isinstance(axes, tuple) else (axes,)
        return aligned(eqn, (d % rank_of(eqn.invars[0]) for d in axes))

    return labels


def _leading(eqn: core.JaxprEqn, count: int) -> AxisLabels:
    """Labels for an operation in which only each array's first `count` axes are independent."""
    return aligned(eqn, range(count, max(map(rank_of, atoms_of(eqn)))))


def trailing(count: int) -> Axes:
    """The rule for an operation on the first operand's last `count` axes.

    The others are a batch.
    """
    return lambda eqn: _leading(eqn, rank_of(eqn.invars[0]) - count)


def fourier(eqn: core.JaxprEqn) -> AxisLabels:
    return _leading(eqn, rank_of(eqn.invars[0]) - len(eqn.params["fft_lengths"]))


def dynamic_window(eqn: core.JaxprEqn) -> AxisLabels:
    """Labels for reading or writing a window. An axis is independent if the window spans it."""
    # The array, the window and any result have one rank. The other operands are scalar starts.
    lengths = zip(*filter(None, map(shape_of, atoms_of(eqn))), strict=True)
    return aligned(eqn, (d for d, own in enumerate(lengths) if len(set(own)) > 1))


def _padded_axes(padding: Iterable[Iterable[int]]) -> set[int]:
    return {d for d, widths in enumerate(padding) if any(widths)}


def padding(eqn: core.JaxprEqn) -> AxisLabels:
    return aligned(eqn, _padded_axes(eqn.params["padding_config"]))


def sliding_window(eqn: core.JaxprEqn) -> AxisLabels:
    params = eqn.params
    names = ("window_dimensions", "window_strides", "base_dilation")
    mixed = {d for name in names for d, size in enumerate(params.get(name, ())) if size != 1}
    return aligned(eqn, mixed | _padded_axes(params["padding"]))


def dropping(param: str | None) -> Axes:
    """The rule for an operation that drops the axes that its parameter `param` names.

    With None, it drops all axes.
    """

    def labels(eqn: core.JaxprEqn) -> AxisLabels:
        every = range(rank_of(eqn.invars[0]))
        axes = eqn.params[param] if param else every
        kept: Labels = [d for d in every if d not in ([axes] if isinstance(axes, int) else axes)]
        return AxisLabels(aligned(eqn).operands, [kept] * len(eqn.outvars))

    return labels


def broadcast(eqn: core.JaxprEqn) -> AxisLabels:
    return AxisLabels([[*map(int, eqn.params["broadcast_dimensions"])]], aligned(eqn).results)


def transpose(eqn: core.JaxprEqn) -> AxisLabels:
    return AxisLabels(aligned(eqn).operands, [[*map(int, eqn.params["permutation"])]])


def stack(eqn: core.JaxprEqn) -> AxisLabels:
    operands, axis = aligned(eqn).operands, eqn.params["axis"]
    return AxisLabels(operands, [[*operands[0][:axis], None, *operands[0][axis:]]])


def triangular_solve(eqn: core.JaxprEqn) -> AxisLabels:
    batch: Labels = [*range(rank_of(eqn.invars[0]) - 2)]
    sides = [*batch, None, "side"] if eqn.params["left_side"] else [*batch, "side", None]
    return AxisLabels([[*batch, None, None], sides], [sides])


def product(eqn: core.JaxprEqn) -> AxisLabels:
    """Labels for a `dot_general`.

    Any further operands are scales, one for each block of the first two.
    """
    contracted, batch = eqn.params["dimension_numbers"]
    operands: list[Labels] = []
    result: Labels = [("batch", i) for i in range(len(batch[0]))]
    for side in range(2):
        shared = {d: ("batch", i) for i, d in enumerate(batch[side])}
        shared |= {d: ("contracted", i) for i, d in enumerate(contracted[side])}
        labels: Labels = [shared.get(d, (side, d)) for d in range(rank_of(eqn.invars[side]))]
        operands.append(labels)
        result += [label for d, label in enumerate(labels) if d not in shared]
    return AxisLabels((operands * 2)[: len(eqn.invars)], [result])


def scaled_matmul(eqn: core.JaxprEqn) -> AxisLabels:
    operands: list[Labels] = [["batch", "left", None], ["batch", "right", None]]
    return AxisLabels(operands * 2, [["batch", "left", "right"]])


def convolution(eqn: core.JaxprEqn) -> AxisLabels:
    dims = eqn.params["dimension_numbers"]
    blank: Labels = [None] * len(dims.lhs_spec)
    lhs, rhs, out = list(blank), list(blank), list(blank)
    if eqn.params["batch_group_count"] == 1:
        lhs[dims.lhs_spec[0]] = out[dims.out_spec[0]] = "batch"
    if eqn.params["feature_group_count"] == 1:
        lhs[dims.lhs_spec[1]] = rhs[dims.rhs_spec[1]] = "contracted"
    return AxisLabels([lhs, rhs], [out])


def _indexed(
    eqn: core.JaxprEqn,
    windows: Any,
    window_axes: tuple[int, ...],
    dropped: tuple[int, ...],
    batch: dict[int, int],
) -> tuple[Labels, Labels, Labels]:
    """The labels of the array, the indices and the `windows` of a gather or a scatter."""
    shape = shape_of(eqn.invars[0])
    indices: Labels = [("index", d) for d in range(rank_of(eqn.invars[1]) - 1)]
    array: Labels = [("index", batch[d]) if d in batch else None for d in range(len(shape))]
    sliced = [d for d in range(len(shape)) if d not in dropped and d not in batch]
    own = {}
    for d, axis in zip(sliced, window_axes, strict=True):
        whole = shape_of(windows)[axis] == shape[d]
        array[d] = own[axis] = ("window", d) if whole else None
    rest = iter(indices)
    labels: Labels = [own[d] if d in own else next(rest) for d in range(rank_of(windows))]
    return array, [*indices, None], labels


def gather(eqn: core.JaxprEqn) -> AxisLabels:
    dims = eqn.params["dimension_numbers"]
    batch = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    windows = eqn.outvars[0], dims.offset_dims, dims.collapsed_slice_dims
    array, indices, result = _indexed(eqn, *windows, batch)
    return AxisLabels([array, indices], [result])


def scatter(eqn: core.JaxprEqn) -> AxisLabels:
    dims = eqn.params["dimension_numbers"]
    batch = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True))
    windows = eqn.invars[2], dims.update_window_dims, dims.inserted_window_dims
    array, indices, updates = _indexed(eqn, *windows, batch)
    return AxisLabels([array, indices, updates], [array])


def high_level(eqn: core.JaxprEqn) -> AxisLabels | None:
    """Labels for `searchsorted`, or None for JAX's other high-level operations.

    JAX traces all of them to one primitive.
    """
    params = high_level_params(eqn, "SearchSorted")
    if not params or rank_of(eqn.invars[0]) != params["batch_dims"] + 1:
        return None
    _, query = aligned(eqn).operands
    return AxisLabels([[*range(params["batch_dims"]), None], query], [query])


# dpjax cannot read the inside of a kernel. So it splits one only along an axis on which JAX has
# recorded that entries are independent.


def only(axis: int | None, atom: Any) -> Labels:
    """The labels of an array of which at most one axis is independent."""
    return ["batch" if d == axis else None for d in range(rank_of(atom))]


def attention(eqn: core.JaxprEqn) -> AxisLabels:
    """Labels for cuDNN's fused attention.

    Operands that are absent are empty placeholders, and a bias may be shared by all rows.
    """
    rows = shape_of(eqn.invars[0])[:1]

    def labels(atoms: Iterable[Any]) -> list[Labels]:
        return [only(0 if shape_of(v)[:1] == rows else None, v) for v in atoms]

    return AxisLabels(labels(eqn.invars), labels(eqn.outvars))


def callback(eqn: core.JaxprEqn) -> AxisLabels:
    """Labels for a callback or an FFI call.

    Each `vmap` puts its axis first on all operands and results.
    """
    return _leading(eqn, callback_vmaps(eqn))


def pallas(eqn: core.JaxprEqn) -> AxisLabels:
    return AxisLabels(*pallas_vmapped_axes(eqn))


def partitioned(eqn: core.JaxprEqn) -> AxisLabels | None:
    factors = partitioning_factors(eqn)
    return factors and AxisLabels(*factors)


def vmapped_primitive(eqn: core.JaxprEqn) -> AxisLabels:
    """Labels for Equinox's `vprim`, which stands for another primitive under `vmap`."""
    operands = map(only, eqn.params["__batch_axes"], eqn.invars)
    return AxisLabels(list(operands), [only(0, v) for v in eqn.outvars])
