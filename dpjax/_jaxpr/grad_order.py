"""When the backward pass computes each gradient.

A jaxpr lists its equations in an order that they can run in, so a gradient's *time* is the place of
the last real work that it needs. Casts, reshapes and elementwise operations do not count: they cost
next to nothing, and JAX may emit them long after their operands exist. The casts of all parameters
to bfloat16, for instance, are undone together at the very end.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_floating
from dpjax._jaxpr.atoms import atoms_of, open_jaxpr
from dpjax._jaxpr.interpret import interpret
from dpjax._jaxpr.primitives import Trait, callee, has, is_plain_call
from dpjax._runtime.compat import scan_layout


class Origin(NamedTuple):
    time: int = 0
    """The position in the program of the last real work that a value needs."""
    stack: tuple[int, int] | None = None
    """The numbers of the scan and of its result, for what a scan stacked or a cast of that."""


def origins(jaxpr: Any) -> list[Origin]:
    """The origin of each of the program's results."""
    clock, scans = itertools.count(1), itertools.count()

    def run(jaxpr: Any, args: Sequence[Origin], reachable: bool) -> list[Origin]:
        return interpret(jaxpr, args, lambda e, a: rule(e, a, reachable), lambda _: Origin())

    def rule(eqn: core.JaxprEqn, args: list[Origin], reachable: bool) -> list[Origin]:
        count = len(eqn.outvars)
        if is_plain_call(eqn):
            return run(callee(eqn), args, reachable and has(eqn, Trait.PLAIN_CALL))
        if eqn.primitive is lax.scan_p and reachable:
            time, scan, carried = next(clock), next(scans), scan_layout(eqn)[1]
            return [Origin(time, (scan, i) if i >= carried else None) for i in range(count)]
        is_cast = eqn.primitive is lax.convert_element_type_p
        if is_cast and all(is_floating(v.aval) for v in atoms_of(eqn)):
            return args
        if has(eqn, Trait.REARRANGES | Trait.ELEMENTWISE):
            return [Origin(max(arg.time for arg in args))] * count
        return [Origin(next(clock))] * count

    return run(jaxpr, [Origin()] * len(open_jaxpr(jaxpr).invars), True)
