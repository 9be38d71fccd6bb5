"""Finding and tracing the backward rules of custom derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import bind
from dpjax._rows.sources import is_jaxs_own
from dpjax._runtime.compat import custom_call


def has_gradient(atom: Any) -> bool:
    kinds = (jnp.integer, jnp.bool_, jax.dtypes.prng_key)
    dtype = getattr(atom.aval, "dtype", np.dtype(bool))
    return not any(jax.dtypes.issubdtype(dtype, kind) for kind in kinds)


def has_backward_rule(eqn: core.JaxprEqn, nested: bool = True) -> bool:
    """Whether it has a custom derivative, apart from JAX's own, which treat rows one by one."""
    for own in primitives.with_nested(eqn) if nested else [eqn]:
        kind, primal = custom_call(own) or (None, None)
        if kind == "jvp" and not is_jaxs_own(primal):
            return True
        if kind == "vjp" and not any(
            e.primitive.name in primitives.FUSED_ATTENTION for e in primitives.with_nested(own)
        ):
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
