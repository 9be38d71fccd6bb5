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
from dpjax._jaxpr.interpret import interpret, open_jaxpr, shape_of
from dpjax._rows.rules.counts import fit_count
from dpjax._rows.sources import is_jaxs_own

_SIZES = {"shape", "new_sizes", "sizes", "reps", "slice_sizes", "length", "unroll"}
_SIZES |= {"start_indices", "limit_indices"}
"""The parameters of primitives that follow the number of rows. The analysis reads their effect."""


class Unfollowed(Exception):
    """The traces do not run side by side."""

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
    """Its parameters that are plain data. As text, so that NaN equals NaN."""
    return {name: repr(value) for name, value in eqn.params.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | enum.Enum | np.generic | np.dtype)


def _outline(jaxpr: core.Jaxpr) -> list[Any]:
    """Its operations and their wiring, with variables numbered as they appear."""
    numbers: dict[Any, int] = {}

    def wires(atoms: Sequence[Any]) -> list[Any]:
        names = [isinstance(v, core.Literal) or numbers.setdefault(v, len(numbers)) for v in atoms]
        return [names, [(len(shape_of(v)), getattr(v.aval, "dtype", None)) for v in atoms]]

    inputs = wires([*jaxpr.invars, *jaxpr.constvars])
    lines = [(eqn.primitive, wires(eqn.invars), wires(eqn.outvars)) for eqn in jaxpr.eqns]
    return [inputs, *lines, wires(jaxpr.outvars)]


def check_side_by_side(jaxprs: Sequence[core.Jaxpr]) -> None:
    """The same operations, wired alike. A `jax.Ref` is not followed."""
    outlines = list(map(_outline, jaxprs))
    for eqn in jaxprs[0].eqns:
        if eqn.effects and any(map(primitives.is_ref, (*eqn.invars, *eqn.outvars))):
            raise Unfollowed(eqn)
    if any(other != outlines[0] for other in outlines):
        eqns = max((jaxpr.eqns for jaxpr in jaxprs), key=len)
        lines = enumerate(zip(*(outline[1:] for outline in outlines), strict=False))
        first = next((i for i, own in lines if own.count(own[0]) < len(own)), 0)
        raise Unfollowed(eqns[min(first, len(eqns) - 1)] if eqns else None)


class _Line(NamedTuple):
    """An operation that computes something."""

    name: tuple[Any, ...]
    operands: list[Any]
    """The number of the line or argument that each comes from, or a `_Constant`."""
    sizes: list[int]
    ranks: list[int]
    settings: dict[str, str]
    inside: list["_Line"]
    may_differ_inside: bool = False
    """JAX's own functions take shortcuts for one row, and mean the same."""


class _Constant(NamedTuple):
    value: Any


_RESHAPING = (lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, lax.transpose_p, lax.copy_p)


def _lines(jaxpr: Any) -> list[_Line]:
    """What it computes, without the reshaping that JAX leaves out for an axis of length one."""
    lines: list[_Line] = []

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        sizes = [math.prod(shape_of(v)) for v in eqn.outvars]
        if eqn.primitive in _RESHAPING or _changes_nothing(eqn):
            return args[:1]
        bodies = primitives.inner_jaxprs(eqn)
        is_jaxs = eqn.primitive.name in primitives.PLAIN_CALLS and is_jaxs_own(bodies[0])
        name = eqn.primitive, is_jaxs and eqn.params.get("name"), len(args), len(sizes)
        ranks, inside = (
            [len(shape_of(v)) for v in eqn.invars],
            [x for own in bodies for x in _lines(own)],
        )
        lines.append(_Line(name, args, sizes, ranks, _settings(eqn), inside, is_jaxs))
        return [(len(lines), i) for i in range(len(sizes))]

    arguments = range(len(open_jaxpr(jaxpr).invars))
    results = interpret(jaxpr, arguments, rule, _Constant)
    return [*lines, _Line((len(results),), results, [], [], {}, [])]


def _changes_nothing(eqn: core.JaxprEqn) -> bool:
    """As a slice of everything does, or a cast that only makes a weak type strong."""
    if eqn.primitive not in (lax.slice_p, lax.convert_element_type_p):
        return False
    before, after = ((shape_of(v), v.aval.dtype) for v in (eqn.invars[0], eqn.outvars[0]))  # type: ignore[attr-defined]
    return before == after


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

    def same_size(*own: int) -> bool:
        return own[-1] == own[0] if own[0] == own[1] else own[-1] < own[0]

    def same_settings(first: _Line, other: _Line, single: _Line) -> bool:
        """Axes are numbered otherwise where JAX has squeezed the row's away."""
        fixed = first.settings.items() & other.settings.items()
        return single.ranks != first.ranks or fixed <= single.settings.items()

    def line_up(*programs: list[_Line]) -> bool:
        return len({tuple(line.name for line in lines) for lines in programs}) == 1

    def same_line(*own: _Line) -> bool:
        inside = [line.inside for line in own]
        return (
            all(map(same_operand, *(line.operands for line in own)))
            and all(map(same_size, *(line.sizes for line in own)))
            and same_settings(*own)
            and (all(map(same_line, *inside)) if line_up(*inside) else own[0].may_differ_inside)
        )

    programs = list(map(_lines, jaxprs))
    return line_up(*programs) and all(map(same_line, *programs))
