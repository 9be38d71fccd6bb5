"""Which results a program computed in bfloat16, whatever dtype it gives them in.

A mixed-precision model casts its float32 parameters down, so their gradients are computed in
bfloat16 and cast up at the end. Sending such a gradient in float32 would send two bytes of zeros
with each number.
"""

import enum
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import open_jaxpr
from dpjax._jaxpr.control_flow import Analysis
from dpjax._jaxpr.linearity import Form, form_of_constant
from dpjax._jaxpr.primitives import Trait, has, is_identity


class _Precision(enum.IntEnum):
    ZERO = 0
    BFLOAT16 = 1
    """The numbers were in bfloat16. A float32 sum of them has more bits, and so is `HIGHER`."""
    HIGHER = 2


def computed_in_bfloat16(jaxpr: Any) -> list[bool]:
    """For each of the program's results, whether it was computed in bfloat16."""
    args = [_Precision.HIGHER] * len(open_jaxpr(jaxpr).invars)
    return [x is _Precision.BFLOAT16 for x in _Precisions().run(jaxpr, args)]


class _Precisions(Analysis[_Precision]):
    def constant(self, value: Any) -> _Precision:
        return _Precision.ZERO if form_of_constant(value) is Form.ZERO else _Precision.HIGHER

    def join(self, a: _Precision, b: _Precision) -> _Precision:
        return max(a, b)

    def chosen_by(self, condition: _Precision, value: _Precision) -> _Precision:
        return value

    def operation(self, eqn: core.JaxprEqn, args: list[_Precision]) -> list[_Precision]:
        result = _Precision.HIGHER
        if is_identity(eqn):
            return args
        adds_zero = has(eqn, Trait.ADDS) and _Precision.ZERO in args
        if eqn.primitive is lax.convert_element_type_p:
            result = _Precision.BFLOAT16 if _is_bfloat16(eqn.invars[0]) else args[0]
        elif has(eqn, Trait.REARRANGES | Trait.JOINS) or adds_zero:
            result = max(args)
        elif eqn.primitive is lax.select_n_p:
            result = max(args[1:])
        return [result] * len(eqn.outvars)


def _is_bfloat16(atom: Any) -> bool:
    return atom.aval.dtype == jnp.bfloat16
