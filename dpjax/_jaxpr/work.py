"""A rough count of a program's multiplications, to tell a model from the small things around it."""

import math
from typing import Any

from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import open_jaxpr, shape_of, size_of
from dpjax._jaxpr.primitives import Trait, has, inner_jaxprs


def flops(jaxpr: Any) -> int:
    """The floating-point operations in a jaxpr's products: an addition for each multiplication."""
    return 2 * sum(map(multiplications, open_jaxpr(jaxpr).eqns))


def multiplications(eqn: core.JaxprEqn) -> int:
    """The number of multiplications in the equation's products, nested ones too.

    A while loop counts as one round.
    """
    if eqn.primitive is lax.dot_general_p:
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return size_of(eqn.outvars[0]) * math.prod(shape_of(eqn.invars[0])[d] for d in contracted)
    if has(eqn, Trait.PRODUCT):
        left, right, result = map(size_of, (*eqn.invars[:2], eqn.outvars[0]))
        # For (m, k) times (k, n) the three sizes multiply to the square of m·k·n.
        return math.isqrt(left * right * result)
    inside = (own for inner in inner_jaxprs(eqn) for own in open_jaxpr(inner).eqns)
    rounds = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
    return rounds * sum(map(multiplications, inside))
