"""Counting a program's multiplications, which tells a model from the small things around it."""

import math
from typing import Any

from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from dpjax._jaxpr.atoms import open_jaxpr, shape_of, size_of
from dpjax._jaxpr.primitives import Trait, has, inner_jaxprs


def flops(jaxpr: Any) -> int:
    """The floating-point operations in the products that a jaxpr's results need."""
    jaxpr = open_jaxpr(jaxpr)
    needed, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return 2 * sum(map(multiplications, needed.eqns))


def multiplications(eqn: core.JaxprEqn) -> int:
    """The number of multiplications in the equation's products, nested ones too.

    A while loop counts as one round, and a cond as all of its branches.
    """
    if eqn.primitive is lax.dot_general_p:
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return size_of(eqn.outvars[0]) * math.prod(shape_of(eqn.invars[0])[d] for d in contracted)
    if eqn.primitive is lax.conv_general_dilated_p:
        kernel, features = eqn.invars[1], eqn.params["dimension_numbers"].rhs_spec[0]
        # The zeros that a transposed convolution puts between its inputs need no products.
        shared = shape_of(kernel)[features] * math.prod(eqn.params["lhs_dilation"])
        return size_of(eqn.outvars[0]) * size_of(kernel) // max(shared, 1)
    if has(eqn, Trait.ATTENTION | Trait.ATTENTION_GRADIENT):
        return _attention(eqn)
    if has(eqn, Trait.PRODUCT):
        left, right, result = map(size_of, (*eqn.invars[:2], eqn.outvars[0]))
        # For (m, k) times (k, n) the three sizes multiply to the square of m·k·n.
        # In a ragged product, each row meets the matrix of only one group.
        groups = shape_of(eqn.invars[2])[-1] if "ragged_dot_dimension_numbers" in eqn.params else 1
        return math.isqrt(left * right * result // groups)
    inside = (own for inner in inner_jaxprs(eqn) for own in open_jaxpr(inner).eqns)
    rounds = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
    return rounds * sum(map(multiplications, inside))


def _attention(eqn: core.JaxprEqn) -> int:
    """cuDNN's kernel makes two products of queries by keys, and five on the way back.

    It skips the keys that a causal mask or a sliding window hides.
    """
    query, key = eqn.invars[:2]
    seen = keys = shape_of(key)[2 if eqn.params["layout"] else 1]
    if window := eqn.params.get("sliding_window_length"):
        width = min(window, keys)
        seen = width - width**2 // (2 * keys)  # The first queries have fewer keys before them.
    elif "CAUSAL" in str(eqn.params.get("mask_type")):
        seen = keys // 2
    return (2 if has(eqn, Trait.ATTENTION) else 5) * size_of(query) * seen
