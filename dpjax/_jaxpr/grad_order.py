"""When the backward pass computes each gradient, and reducing scanned layers inside their loop.

A jaxpr lists its equations in an order that they can run in, so a gradient's *time* is the place of
the last real work that it needs. Casts, reshapes and elementwise operations do not count: they cost
next to nothing, and JAX may emit them long after their operands exist. The casts of all parameters
to bfloat16, for instance, are undone together at the very end.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_floating
from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import bind, interpret, open_jaxpr, rescan
from dpjax._runtime.compat import scan_layout


class Origin(NamedTuple):
    time: int = 0
    """The position in the program of the last real work that a value needs."""
    stack: tuple[int, int] | None = None
    """(scan, result) if it is what a scan stacked, or a cast of that."""


def origins(jaxpr: Any) -> list[Origin]:
    """Of each of the program's results."""
    clock, scans = itertools.count(1), itertools.count()

    def run(jaxpr: Any, args: Sequence[Origin], reachable: bool) -> list[Origin]:
        return interpret(jaxpr, args, lambda e, a: rule(e, a, reachable), lambda _: Origin())

    def rule(eqn: core.JaxprEqn, args: list[Origin], reachable: bool) -> list[Origin]:
        name, count = eqn.primitive.name, len(eqn.outvars)
        if primitives.is_plain_call(eqn):
            return run(primitives.callee(eqn), args, reachable and name in primitives.PLAIN_CALLS)
        if eqn.primitive is lax.scan_p and reachable:
            time, scan, carried = next(clock), next(scans), scan_layout(eqn)[1]
            return [Origin(time, (scan, i) if i >= carried else None) for i in range(count)]
        is_cast = eqn.primitive is lax.convert_element_type_p
        if is_cast and all(is_floating(v.aval) for v in (*eqn.invars, *eqn.outvars)):
            return args
        if name in primitives.REARRANGING or name in primitives.ELEMENTWISE:
            return [Origin(max(arg.time for arg in args))] * count
        return [Origin(next(clock))] * count

    return run(jaxpr, [Origin()] * len(open_jaxpr(jaxpr).invars), True)


def run_with_layers(
    jaxpr: Any,
    args: Sequence[Any],
    layers: Mapping[int, tuple[tuple[int, int], Callable[[jax.Array], jax.Array]]],
    earlier: Mapping[int, jax.Array],
) -> list[Any]:
    """The program's results, with `earlier` added to them. Both mappings go by a result's number.

    `layers` has an `Origin.stack` and a function. That result passes through the function one layer
    at a time, inside the scan that stacks it, and after the addition.
    """
    scans, reduced = itertools.count(), {}

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn.primitive.name in primitives.PLAIN_CALLS and layers:
            return interpret(primitives.callee(eqn), args, rule)
        scan = next(scans) if eqn.primitive is lax.scan_p else None
        own = {i: result for i, ((number, result), _) in layers.items() if number == scan}
        if not own:
            return bind(eqn, args)

        def body(operands: list[Any], before: dict[int, jax.Array]) -> tuple[list[Any], Any]:
            results = interpret(eqn.params["jaxpr"], operands, bind)
            sums = {i: before[i] + results[n] if before else results[n] for i, n in own.items()}
            return results, {i: layers[i][1](x) for i, x in sums.items()}

        results, totals = rescan(eqn, args, body, {i: earlier[i] for i in own if i in earlier})
        reduced.update(totals)
        return results

    results = interpret(jaxpr, args, rule)
    return [
        reduced[i] if i in reduced else earlier[i] + x if i in earlier else x
        for i, x in enumerate(results)
    ]
