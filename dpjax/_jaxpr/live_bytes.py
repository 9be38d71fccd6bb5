"""An estimate of a program's memory from its trace. It errs high, since it knows of no fusion."""

from typing import Any

from dpjax._jaxpr.atoms import nbytes, open_jaxpr, variables
from dpjax._jaxpr.primitives import inner_jaxprs


def live_bytes(jaxpr: Any) -> int:
    """The most bytes of results and intermediate values that are needed at once."""
    jaxpr = open_jaxpr(jaxpr)
    given = {*jaxpr.invars, *jaxpr.constvars}
    live = set(variables(jaxpr.outvars)) - given
    most = now = nbytes(live)
    for eqn in reversed(jaxpr.eqns):
        if not (results := live.intersection(eqn.outvars)):
            continue
        operands = set(variables(eqn.invars)) - given - live
        inside = max(map(live_bytes, inner_jaxprs(eqn)), default=0)
        most = max(most, now + nbytes(operands) + inside)
        live -= results
        live |= operands
        now += nbytes(operands) - nbytes(results)
    return most
