"""A rough count of a program's multiplications, to tell a model from the small things around it."""

import math

from jax import lax
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import open_jaxpr, shape_of


def multiplications(eqn: core.JaxprEqn) -> int:
    """In its products and convolutions, nested ones too. A `while_loop` counts as one round."""
    if eqn.primitive.name in primitives.PRODUCTS:
        left, right, result = (math.prod(shape_of(v)) for v in (*eqn.invars[:2], eqn.outvars[0]))
        # For (m, k) times (k, n) the three sizes multiply to the square of m·k·n.
        return math.isqrt(left * right * result)
    inside = (own for inner in primitives.inner_jaxprs(eqn) for own in open_jaxpr(inner).eqns)
    rounds = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
    return rounds * sum(map(multiplications, inside))
