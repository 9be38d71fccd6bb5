"""Finding and tracing the backward rules of custom derivatives."""

from typing import Any

import jax
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import bind
from dpjax._jaxpr.primitives import Trait
from dpjax._jaxpr.source_lines import is_jaxs_own
from dpjax._runtime.compat import custom_call


def has_backward_rule(eqn: core.JaxprEqn, nested: bool = True) -> bool:
    """Whether the equation has a custom derivative other than JAX's own.

    Those treat rows one by one.
    """
    for own in primitives.with_nested(eqn) if nested else [eqn]:
        kind, primal = custom_call(own) or (None, None)
        if kind == "jvp" and not is_jaxs_own(primal):
            return True
        if kind == "vjp" and not primitives.holds(own, Trait.ATTENTION):
            return True
    return False


def trace_backward(eqn: core.JaxprEqn, operands: list[int], results: list[int]) -> Any:
    def rule(args: list[Any], cotangents: list[Any]) -> Any:
        def forward(*own: Any) -> list[Any]:
            given = dict(zip(operands, own, strict=True))
            outs = bind(eqn, [given.get(i, x) for i, x in enumerate(args)])
            return [outs[i] for i in results]

        return jax.vjp(forward, *(args[i] for i in operands))[1](cotangents)

    cotangents = [eqn.outvars[i].aval.to_tangent_aval() for i in results]
    return jax.make_jaxpr(rule)([v.aval for v in eqn.invars], cotangents)
