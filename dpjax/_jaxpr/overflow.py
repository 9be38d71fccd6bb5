"""Noticing that an integer total has wrapped, by computing it in floating point too.

Only totals, positions of rows and what is computed from them are checked. Those grow with the
dataset, while other integers may wrap on purpose, as hashes and random numbers do.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.trees import PyTree
from dpjax._jaxpr.atoms import shape_of
from dpjax._jaxpr.control_flow import Reports, bodies, rebuild
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, callee, has, is_plain_call, with_nested
from dpjax._runtime.compat import scan_layout


def estimate(eqn: core.JaxprEqn, operands: Sequence[Any]) -> jax.Array | None:
    """The result in float32, if the equation is integer arithmetic that can wrap."""
    if not has(eqn, Trait.WRAPS) or not _is_integer(eqn.outvars[0].aval):
        return None
    floats = [jnp.asarray(x, jnp.float32) for x in operands]
    if has(eqn, Trait.SCATTERS):
        sign = 1 if eqn.primitive is lax.scatter_add_p else -1
        dimensions, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        return lax.scatter_add(floats[0], operands[1], sign * floats[2], dimensions, mode=mode)
    dtypes = {name: None for name in ("preferred_element_type", "out_dtype") if name in eqn.params}
    return bind(eqn.replace(params=eqn.params | dtypes), floats)[0]


def has_wrapped(value: Any, estimated: Any) -> Any:
    """Whether any entry of `value` has wrapped, judged by its estimate in floats.

    Wrapping moves a value by its dtype's whole range, and rounding by far less.
    """
    half = 2.0 ** (jnp.iinfo(value.dtype).bits - 1)
    return (abs(estimated - value.astype(estimated.dtype)) > half).any()


def checked(
    fn: Callable[[PyTree], PyTree], totals: PyTree, rows: int | None = None
) -> tuple[PyTree, jax.Array]:
    """`fn(totals)`, and whether it overflows. `rows` is the number that `fn` itself sums over."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(totals)
    results, overflows = _run(jaxpr, [_Value(x, True) for x in jax.tree.leaves(totals)], rows)
    return jax.tree.structure(shapes).unflatten(results), overflows


class _Value(NamedTuple):
    array: Any
    is_checked: bool = False


def _run(jaxpr: Any, args: Sequence[_Value], rows: int | None) -> tuple[list[Any], jax.Array]:
    found = [jnp.array(False)]

    def rule(eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        if is_plain_call(eqn):
            return interpret(callee(eqn), operands, rule, _Value)
        arrays, marks = [x.array for x in operands], [x.is_checked for x in operands]
        if not any(marks) and not any(_spans(x, rows) for x in with_nested(eqn)):
            return list(map(_Value, bind(eqn, arrays)))
        if eqn.primitive is lax.scan_p:
            start, carried = scan_layout(eqn)
            marks[start : start + carried] = [True] * carried
        if eqn.primitive in (lax.scan_p, lax.cond_p):

            def body(i: int, own: list[Any], _: None) -> tuple[list[Any], Reports]:
                # A cond's first operand is not passed to its branches.
                given = list(map(_Value, own, marks[len(marks) - len(own) :]))
                results, overflows = _run(bodies(eqn)[i], given, rows)
                return results, {"overflows": overflows}

            results, reports = rebuild(eqn, arrays, body)
            overflows = reports["overflows"]
        else:
            results = bind(eqn, arrays)
            overflows = _overflows(eqn, arrays, results)
        found.append(jnp.any(overflows))
        is_random = has(eqn, Trait.RANDOM)
        return [_Value(x, not is_random) for x in results]

    results = interpret(jaxpr, args, rule, _Value)
    return [x.array for x in results], jnp.stack(found).any()


def _spans(eqn: core.JaxprEqn, rows: int | None) -> bool:
    """Whether the equation sums or counts along an axis whose length is a multiple of `rows`."""
    if not rows:
        return False

    def axes(atoms: Sequence[Any]) -> int:
        return max(sum(length % rows == 0 for length in shape_of(v)) for v in atoms)

    if eqn.primitive in (lax.iota_p, lax.cumsum_p):
        axis = eqn.params["dimension" if eqn.primitive is lax.iota_p else "axis"]
        return shape_of(eqn.outvars[0])[axis] % rows == 0
    return has(eqn, Trait.WRAPS) and axes(eqn.outvars) < axes(eqn.invars)


def _overflows(eqn: core.JaxprEqn, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    if eqn.primitive is not lax.convert_element_type_p:
        estimated = estimate(eqn, operands)
        return estimated is not None and has_wrapped(results[0], estimated)
    old, new = jnp.asarray(operands[0]), jnp.asarray(results[0])
    if not _is_integer(new):
        return jnp.isinf(new) & jnp.isfinite(old)
    if _is_integer(old):
        return has_wrapped(new, old.astype(jnp.float32))
    # A float that is out of range becomes the nearest integer in range.
    limits, whole = jnp.iinfo(new.dtype), jnp.trunc(old.real.astype(float))
    return (whole < float(limits.min)) | (whole >= float(limits.max + 1))


def _is_integer(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jnp.integer)
