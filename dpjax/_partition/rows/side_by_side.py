"""Whether a function did the same thing at different row counts.

Python code can branch on `len(x)`, and a trace shows only the branch that was taken. So dpjax runs
the trace of one part's rows only if the trace of the real number of rows agrees with it.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_key
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import atoms_of, dtype_of, has_gradient, is_ref, open_jaxpr, shape_of
from dpjax._jaxpr.interpret import interpret
from dpjax._jaxpr.primitives import equations
from dpjax._jaxpr.source_lines import is_from_jax_function
from dpjax._partition.rows.backward import has_backward_rule, trace_backward
from dpjax._partition.rows.counts import fit_count
from dpjax._partition.rows.rowwise import declared_operands

_SIZES = {"shape", "new_sizes", "sizes", "reps", "slice_sizes", "length", "unroll", "__axis_size"}
_SIZES |= {"start_indices", "limit_indices"}
"""The parameters of primitives that follow the number of rows. The analysis reads their effect."""
_RESHAPING = (lax.broadcast_in_dim_p, lax.reshape_p, lax.copy_p)
"""Operations that JAX leaves out where they change nothing.

Their effect shows in the shapes that follow.
"""
_WITH_SHORTCUTS = ("matmul", "einsum", "_einsum", "take_along_axis")
"""JAX's functions that squeeze an axis of length one away, and bring it back."""


class Unfollowed(Exception):
    """Raised when the traces at different row counts do not have the same operations."""

    def __init__(self, eqn: core.JaxprEqn | None = None) -> None:
        self.eqn = eqn


def same_value(a: Any, b: Any) -> bool:
    if a is b or any(isinstance(x, jax.core.Tracer) for x in (a, b)):
        return a is b
    if is_key(a) or is_key(b):
        return a is b
    a, b = np.asarray(a), np.asarray(b)
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def changes_settings(eqns: Sequence[core.JaxprEqn]) -> bool:
    """Whether an operation has another axis, exponent or such in some trace."""
    first, *others = (_settings(eqn).items() for eqn in eqns)
    return any(name not in _SIZES for own in others for name, _ in first ^ own)


def _settings(eqn: core.JaxprEqn) -> dict[str, str]:
    """The equation's parameters that are plain data, as text, so that NaN equals NaN."""
    # The name of a call of `rowwise` changes with the number of rows, and `rowwise.py` reads it.
    params = eqn.params | ({} if declared_operands(eqn) is None else {"name": None})
    return {name: repr(value) for name, value in params.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | enum.Enum | np.generic | np.dtype)


def _wiring(jaxpr: core.Jaxpr) -> list[Any]:
    """The jaxpr's operations and their wiring, with variables numbered as they appear."""
    numbers: dict[Any, int] = {}

    def wires(atoms: Sequence[Any]) -> list[Any]:
        names = [isinstance(v, core.Literal) or numbers.setdefault(v, len(numbers)) for v in atoms]
        return [names, [(len(shape_of(v)), getattr(v.aval, "dtype", None)) for v in atoms]]

    inputs = wires([*jaxpr.invars, *jaxpr.constvars])
    lines = [(eqn.primitive, wires(eqn.invars), wires(eqn.outvars)) for eqn in jaxpr.eqns]
    return [inputs, *lines, wires(jaxpr.outvars)]


def check_side_by_side(jaxprs: Sequence[core.Jaxpr]) -> None:
    """Raises `Unfollowed` unless all have the same operations, wired alike, and no `jax.Ref`."""
    wirings = list(map(_wiring, jaxprs))
    for eqn in jaxprs[0].eqns:
        if eqn.effects and any(map(is_ref, atoms_of(eqn))):
            raise Unfollowed(eqn)
    if any(other != wirings[0] for other in wirings):
        eqns = max((jaxpr.eqns for jaxpr in jaxprs), key=len)
        lines = enumerate(zip(*(wiring[1:] for wiring in wirings), strict=False))
        first = next((i for i, own in lines if own.count(own[0]) < len(own)), 0)
        raise Unfollowed(eqns[min(first, len(eqns) - 1)] if eqns else None)


def literals_that_differ(jaxpr: Any, other: Any) -> set[int]:
    """The ids of the literals of `jaxpr` that have another value in `other`, if the two line up."""
    ours, theirs = (
        [v for eqn in equations(own) for v in eqn.invars if isinstance(v, core.Literal)]
        for own in (jaxpr, other)
    )
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    return {id(a) for a, b in pairs if not same_value(a.val, b.val)}


class _Line(NamedTuple):
    """An operation that computes or moves something."""

    name: tuple[Any, ...]
    operands: list[Any]
    """The number of the line or argument that each comes from, or a `_Constant`."""
    shapes: list[tuple[int, ...]]
    """The shapes of its operands and results."""
    settings: dict[str, str]
    inside: list["_Line"]


class _Constant(NamedTuple):
    value: Any


def _lines(jaxpr: Any) -> list[_Line]:
    """The jaxpr's operations, without the shortcuts that JAX takes on an axis of length one."""
    lines: list[_Line] = []

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        takes_shortcuts = is_from_jax_function(eqn, _WITH_SHORTCUTS)
        if eqn.primitive in _RESHAPING or _changes_nothing(eqn):
            return args[:1]
        if takes_shortcuts and eqn.primitive in (lax.squeeze_p, lax.transpose_p):
            return args
        name = eqn.primitive, len(args), len(eqn.outvars)
        shapes = [shape_of(v) for v in atoms_of(eqn)]
        if takes_shortcuts:
            lines.append(_Line(name, args, [(math.prod(x),) for x in shapes], {}, []))
        else:
            inside = [line for body in _bodies(eqn) for line in _lines(body)]
            lines.append(_Line(name, args, shapes, _settings(eqn), inside))
        return [(len(lines), i) for i in range(len(eqn.outvars))]

    opened = open_jaxpr(jaxpr)
    results = interpret(jaxpr, range(len(opened.invars)), rule, _Constant)
    return [*lines, _Line((len(results),), results, list(map(shape_of, opened.outvars)), {}, [])]


def _changes_nothing(eqn: core.JaxprEqn) -> bool:
    """Whether the equation slices everything, or is a cast that only makes a weak type strong."""
    if eqn.primitive not in (lax.slice_p, lax.convert_element_type_p):
        return False
    before, after = ((shape_of(v), dtype_of(v)) for v in (eqn.invars[0], eqn.outvars[0]))
    return before == after


def _bodies(eqn: core.JaxprEqn) -> list[Any]:
    """The equation's jaxprs and its backward rule, which is Python code that may branch too."""
    bodies = primitives.inner_jaxprs(eqn)
    if not has_backward_rule(eqn, nested=False):
        return bodies
    operands, results = (
        [i for i, v in enumerate(atoms) if has_gradient(v)] for atoms in (eqn.invars, eqn.outvars)
    )
    try:
        return [*bodies, trace_backward(eqn, operands, results)]
    except Exception:  # If the gradient is ever taken, JAX raises this again.
        return bodies


def agrees_on_one_row(jaxprs: Sequence[Any], sizes: Sequence[int]) -> bool:
    """Whether the last of `jaxprs`, which is of one row, does what the others do at `sizes`."""

    def same_operand(*given: Any) -> bool:
        if not all(isinstance(x, _Constant) for x in given):
            return not any(isinstance(x, _Constant) for x in given) and given[-1] == given[0]
        values = [x.value for x in given]
        if all(same_value(values[0], x) for x in values[1:]):
            return True
        if any(isinstance(x, jax.core.Tracer) or is_key(x) or x is None for x in values):
            return False
        arrays = list(map(np.asarray, values))
        if arrays[0].shape != arrays[1].shape:  # Ones or positions, as the analysis has checked.
            return bool(arrays[-1].size and arrays[-1].flat[0] == arrays[0].flat[0])
        return fit_count(arrays, [*sizes, 1], arrays[0].dtype) is not None

    def same_shape(*shapes: tuple[int, ...]) -> bool:
        if len(set(map(len, shapes))) > 1:
            return False
        lengths = zip(*shapes, strict=True)
        return all(one == a if a == b else one < a for a, b, one in lengths)

    def same_line(first: _Line, other: _Line, single: _Line) -> bool:
        return (
            all(map(same_operand, first.operands, other.operands, single.operands))
            and all(map(same_shape, first.shapes, other.shapes, single.shapes))
            and first.settings.items() & other.settings.items() <= single.settings.items()
            and same_lines(first.inside, other.inside, single.inside)
        )

    def same_lines(*programs: list[_Line]) -> bool:
        line_up = len({tuple(line.name for line in lines) for lines in programs}) == 1
        return line_up and all(map(same_line, *programs))

    return same_lines(*map(_lines, jaxprs))
