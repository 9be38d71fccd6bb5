"""Making a jaxpr take inputs that have already had the cast that it would apply to them."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.extend import core

from dpjax._jaxpr.atoms import dtype_of
from dpjax._jaxpr.control_flow import Reports, bodies, rebuild
from dpjax._jaxpr.interpret import bind, interpret, without_sharding


def with_narrower_inputs(jaxpr: Any, dtypes: Mapping[int, Any]) -> Any:
    """The jaxpr, traced again with `dtypes` for the inputs at those places.

    On their way to the cast, it may only move those inputs' entries or pass them to bodies.
    """
    types = list(map(without_sharding, jaxpr.in_avals))
    for place, dtype in dtypes.items():
        types[place] = types[place].update(dtype=dtype)
    return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, _rule))(*types)


def _rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    pairs = zip(args, eqn.invars, strict=True)
    if not bodies(eqn) or all(jax.typeof(x).dtype == dtype_of(v) for x, v in pairs):
        return bind(eqn, args)

    def body(number: int, operands: list[Any], _: None) -> tuple[list[Any], Reports]:
        return interpret(bodies(eqn)[number], operands, _rule), {}

    return bind(eqn, [], lambda: rebuild(eqn, args, body)[0])
