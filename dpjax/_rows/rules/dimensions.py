"""Where each axis of an operation's operands goes, written as `einsum` would write it.

Every axis gets a label. Axes with the same label run in step, so the operation can be done on a
part of them at a time. A label that the result lacks is reduced. None marks an axis whose entries
are mixed in any other way, and an operation that is not listed here has only such axes.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from jax import lax
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import shape_of
from dpjax._runtime.compat import high_level_params

Labels = list[Hashable]

_USING_KEYS = primitives.DRAWING | primitives.SAMPLING | {core.primitives.random_fold_in_p.name}
_MIXING_KEYS = ("key<rbg>", "key<urbg>")
"""Given an array of keys, these generators draw everything from the first."""


class AxisLabels(NamedTuple):
    operands: list[Labels]
    results: list[Labels]
    op: str | None = None
    """How results on parts of a reduced axis combine."""
    shared: tuple[int, ...] = ()
    """The results that read no row, and so are the same on every part."""


def axis_labels(eqn: core.JaxprEqn) -> AxisLabels | None:
    if params := high_level_params(eqn, "SearchSorted"):
        batch: Labels = [*range(params["batch_dims"])]
        _, query = _aligned(eqn).operands
        simple = _rank(eqn.invars[0]) == len(batch) + 1
        return AxisLabels([[*batch, None], query], [query]) if simple else None
    if eqn.primitive.name in _USING_KEYS and eqn.invars[0].aval.dtype.name in _MIXING_KEYS:  # type: ignore[attr-defined]
        return None
    rule = _RULES.get(eqn.primitive.name)
    return rule(eqn) if rule else None


def _rank(atom: object) -> int:
    return len(shape_of(atom))


def _aligned(eqn: core.JaxprEqn, mixed: Iterable[int] = ()) -> AxisLabels:
    """Axis i of every operand and result is the same axis, unless it is in `mixed`."""
    mixed = set(mixed)

    def labels(atoms: Iterable[object]) -> list[Labels]:
        return [[None if d in mixed else d for d in range(_rank(v))] for v in atoms]

    return AxisLabels(labels(eqn.invars), labels(eqn.outvars))


def _along(param: str) -> Callable[[core.JaxprEqn], AxisLabels]:
    def rule(eqn: core.JaxprEqn) -> AxisLabels:
        axes = eqn.params.get(param, -1)
        axes = axes if isinstance(axes, tuple) else (axes,)
        return _aligned(eqn, (d % _rank(eqn.invars[0]) for d in axes))

    return rule


def _trailing(count: Callable[[core.JaxprEqn], int]) -> Callable[[core.JaxprEqn], AxisLabels]:
    def rule(eqn: core.JaxprEqn) -> AxisLabels:
        most = max(map(_rank, (*eqn.invars, *eqn.outvars)))
        return _aligned(eqn, range(_rank(eqn.invars[0]) - count(eqn), most))

    return rule


def _unequal(a: object, b: object) -> list[int]:
    return [d for d, (x, y) in enumerate(zip(shape_of(a), shape_of(b), strict=True)) if x != y]


def _padded(padding: Iterable[Iterable[int]]) -> set[int]:
    return {d for d, widths in enumerate(padding) if any(widths)}


def _windowed(eqn: core.JaxprEqn) -> AxisLabels:
    params = eqn.params
    names = ("window_dimensions", "window_strides", "base_dilation")
    mixed = {d for name in names for d, size in enumerate(params.get(name, ())) if size != 1}
    return _aligned(eqn, mixed | _padded(params["padding"]))


def _without(eqn: core.JaxprEqn, axes: Iterable[object], op: str | None = None) -> AxisLabels:
    kept: Labels = [d for d in range(_rank(eqn.invars[0])) if d not in axes]
    return AxisLabels(_aligned(eqn).operands, [kept] * len(eqn.outvars), op)


def _reduction(eqn: core.JaxprEqn) -> AxisLabels:
    logical = eqn.primitive in (lax.reduce_or_p, lax.reduce_and_p)
    bitwise = logical and eqn.invars[0].aval.dtype != bool  # type: ignore[attr-defined]
    op = primitives.REDUCTIONS[eqn.primitive.name]
    return _without(eqn, eqn.params["axes"], op if len(eqn.outvars) == 1 and not bitwise else None)


def _broadcast(eqn: core.JaxprEqn) -> AxisLabels:
    return AxisLabels([[*map(int, eqn.params["broadcast_dimensions"])]], _aligned(eqn).results)


def _stack(eqn: core.JaxprEqn) -> AxisLabels:
    operands, axis = _aligned(eqn).operands, eqn.params["axis"]
    return AxisLabels(operands, [[*operands[0][:axis], None, *operands[0][axis:]]])


def _triangular_solve(eqn: core.JaxprEqn) -> AxisLabels:
    batch: Labels = [*range(_rank(eqn.invars[0]) - 2)]
    sides = [*batch, None, "side"] if eqn.params["left_side"] else [*batch, "side", None]
    return AxisLabels([[*batch, None, None], sides], [sides])


def _dot(eqn: core.JaxprEqn) -> AxisLabels:
    contracted, batch = eqn.params["dimension_numbers"]
    operands: list[Labels] = []
    result: Labels = [("batch", i) for i in range(len(batch[0]))]
    for side in range(2):
        shared = {d: ("batch", i) for i, d in enumerate(batch[side])}
        shared |= {d: ("contracted", i) for i, d in enumerate(contracted[side])}
        labels: Labels = [shared.get(d, (side, d)) for d in range(_rank(eqn.invars[side]))]
        operands.append(labels)
        result += [label for d, label in enumerate(labels) if d not in shared]
    return AxisLabels(operands, [result], "sum")


def _scaled_dot(eqn: core.JaxprEqn) -> AxisLabels:
    """Each operand has an array of scales, with one for each block of the contracted axis."""
    product = _dot(eqn)
    return AxisLabels((product.operands * 2)[: len(eqn.invars)], product.results)


def _scaled_matmul(eqn: core.JaxprEqn) -> AxisLabels:
    operands: list[Labels] = [["batch", "left", None], ["batch", "right", None]]
    return AxisLabels(operands * 2, [["batch", "left", "right"]])


def _convolution(eqn: core.JaxprEqn) -> AxisLabels:
    dims = eqn.params["dimension_numbers"]
    blank: Labels = [None] * len(dims.lhs_spec)
    lhs, rhs, out = list(blank), list(blank), list(blank)
    if eqn.params["batch_group_count"] == 1:
        lhs[dims.lhs_spec[0]] = out[dims.out_spec[0]] = "batch"
    if eqn.params["feature_group_count"] == 1:
        lhs[dims.lhs_spec[1]] = rhs[dims.rhs_spec[1]] = "contracted"
    return AxisLabels([lhs, rhs], [out], "sum")


def _indexed(
    eqn: core.JaxprEqn,
    windows: object,
    window_axes: tuple[int, ...],
    dropped: tuple[int, ...],
    batch: dict[int, int],
) -> tuple[Labels, Labels, Labels]:
    """The labels of the array, the indices and the `windows` of a gather or a scatter."""
    shape = shape_of(eqn.invars[0])
    indices: Labels = [("index", d) for d in range(_rank(eqn.invars[1]) - 1)]
    array: Labels = [("index", batch[d]) if d in batch else None for d in range(len(shape))]
    sliced = [d for d in range(len(shape)) if d not in dropped and d not in batch]
    own = {}
    for d, axis in zip(sliced, window_axes, strict=True):
        whole = shape_of(windows)[axis] == shape[d]
        array[d] = own[axis] = ("window", d) if whole else None
    rest = iter(indices)
    labels: Labels = [own[d] if d in own else next(rest) for d in range(_rank(windows))]
    return array, [*indices, None], labels


def _gather(eqn: core.JaxprEqn) -> AxisLabels:
    dims = eqn.params["dimension_numbers"]
    batch = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    windows = eqn.outvars[0], dims.offset_dims, dims.collapsed_slice_dims
    array, indices, result = _indexed(eqn, *windows, batch)
    return AxisLabels([array, indices], [result])


def _scatter(eqn: core.JaxprEqn) -> AxisLabels:
    dims = eqn.params["dimension_numbers"]
    batch = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True))
    windows = eqn.invars[2], dims.update_window_dims, dims.inserted_window_dims
    array, indices, updates = _indexed(eqn, *windows, batch)
    return AxisLabels([array, indices, updates], [array], primitives.SCATTERS[eqn.primitive.name])


_RULES: dict[str, Callable[[core.JaxprEqn], AxisLabels]] = {
    **dict.fromkeys(primitives.ELEMENTWISE | primitives.RANDOM | primitives.RECASTS, _aligned),
    # Along the row axis these are safe only for whole blocks of rows, which the caller checks.
    **dict.fromkeys(primitives.BLOCKWISE, _aligned),
    **dict.fromkeys(primitives.MATRIX_FUNCTIONS, _trailing(lambda _: 2)),
    **dict.fromkeys(primitives.VECTOR_FUNCTIONS, _trailing(lambda _: 1)),
    **dict.fromkeys(primitives.SAMPLING, _trailing(lambda _: 0)),
    **dict.fromkeys(primitives.CUMULATIVE | {lax.top_k_p.name}, _along("axis")),
    **dict.fromkeys(primitives.WINDOWED, _windowed),
    **dict.fromkeys(primitives.REDUCTIONS, _reduction),
    **dict.fromkeys(primitives.SCATTERS, _scatter),
    lax.approx_top_k_p.name: _along("reduction_dimension"),
    lax.broadcast_in_dim_p.name: _broadcast,
    lax.conv_general_dilated_p.name: _convolution,
    lax.dot_general_p.name: _dot,
    lax.dynamic_slice_p.name: lambda e: _aligned(e, _unequal(e.invars[0], e.outvars[0])),
    lax.dynamic_update_slice_p.name: lambda e: _aligned(e, _unequal(*e.invars[:2])),
    lax.fft_p.name: _trailing(lambda e: len(e.params["fft_lengths"])),
    lax.gather_p.name: _gather,
    lax.pad_p.name: lambda e: _aligned(e, _padded(e.params["padding_config"])),
    lax.reduce_p.name: lambda e: _without(e, e.params["dimensions"]),
    lax.rev_p.name: _along("dimensions"),
    primitives.SCALED_DOT: _scaled_dot,
    primitives.SCALED_MATMUL: _scaled_matmul,
    primitives.EQUINOX_ANY: lambda e: _without(e, range(_rank(e.invars[0])), "max"),
    lax.sort_p.name: _along("dimension"),
    lax.squeeze_p.name: lambda e: _without(e, e.params["dimensions"]),
    primitives.STACK: _stack,
    lax.transpose_p.name: lambda e: AxisLabels(
        _aligned(e).operands, [[*map(int, e.params["permutation"])]]
    ),
    lax.linalg.triangular_solve_p.name: _triangular_solve,
    primitives.UNSTACK: lambda e: _without(e, (e.params["axis"],)),
}
