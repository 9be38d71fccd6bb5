"""When the backward pass produces each gradient, and sending stacked layers from inside it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dpjax._jaxpr.interpret import bind, interpret, open_jaxpr, rescan
from dpjax._jaxpr.primitives import ELEMENTWISE
from dpjax._world.compat import scan_layout

# These cost next to nothing, and JAX may emit them long after their operands exist: the casts of
# all parameters to bfloat16 are undone together, at the very end.
_REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split")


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
        if name in ("jit", "remat2"):
            return run(eqn.params["jaxpr"], args, reachable and name == "jit")
        if name == "scan" and reachable:
            time, scan, carried = next(clock), next(scans), scan_layout(eqn)[1]
            return [Origin(time, (scan, i) if i >= carried else None) for i in range(count)]
        if name == "convert_element_type" and all(
            jnp.issubdtype(v.aval.dtype, jnp.floating)  # type: ignore[attr-defined]
            for v in (*eqn.invars, *eqn.outvars)
        ):
            return args
        if name in _REARRANGING or name in ELEMENTWISE:
            return [Origin(max(arg.time for arg in args))] * count
        return [Origin(next(clock))] * count

    return run(jaxpr, [Origin()] * len(open_jaxpr(jaxpr).invars), True)


def run_with_layers(
    jaxpr: Any,
    args: Sequence[Any],
    stacks: Mapping[int, tuple[int, int]],
    earlier: Mapping[int, jax.Array],
    send: Callable[[int, jax.Array], jax.Array],
) -> list[Any]:
    """The program's results. Those in `stacks` pass through `send` layer by layer, in their scan.

    What `earlier` has for a result is added to it first.
    """
    scans, sent = itertools.count(), {}

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn.primitive.name == "jit" and stacks:
            return interpret(eqn.params["jaxpr"], args, rule)
        scan = next(scans) if eqn.primitive.name == "scan" else None
        own = {i: result for i, (number, result) in stacks.items() if number == scan}
        if not own:
            return bind(eqn, args)

        def body(operands: list[Any], before: dict[int, jax.Array]) -> tuple[list[Any], Any]:
            results = interpret(eqn.params["jaxpr"], operands, bind)
            layers = {i: before[i] + results[n] if before else results[n] for i, n in own.items()}
            return results, {i: send(i, x) for i, x in layers.items()}

        results, totals = rescan(eqn, args, body, {i: earlier[i] for i in own if i in earlier})
        sent.update(totals)
        return results

    results = interpret(jaxpr, args, rule)
    return [
        sent[i] if i in sent else earlier[i] + x if i in earlier else x
        for i, x in enumerate(results)
    ]
