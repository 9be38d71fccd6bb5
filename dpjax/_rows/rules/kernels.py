"""Axis labels for kernels and callbacks, whose insides dpjax cannot read.

A kernel is split only along an axis on which JAX has recorded, or the user has declared, that it
treats entries independently. All its other axes are mixed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import equations, shape_of
from dpjax._jaxpr.propagate import Dependence
from dpjax._rows.rules.dimensions import AxisLabels, Labels
from dpjax._rows.rules.rowwise import declared_operands
from dpjax._runtime.compat import callback_vmaps, pallas_vmapped_axes, partitioning_factors

Eqns = Sequence[core.JaxprEqn]
"""One equation, in each trace."""


def kernel_labels(eqns: Eqns) -> AxisLabels | None:
    if declared_operands(eqns[0]) is not None:
        return _declared(eqns)
    rule = _RULES.get(eqns[0].primitive.name)
    return rule(eqns) if rule else None


def _leading(atom: Any, count: int) -> Labels:
    """The first `count` axes are independent."""
    return [d if d < count else None for d in range(len(shape_of(atom)))]


def _declared(eqns: Eqns) -> AxisLabels | None:
    eqn = eqns[0]
    body, first = primitives.callee(eqn), len(eqn.invars) - (declared_operands(eqn) or 0)
    # A draw for each row depends on the row's place in the batch, whatever was promised.
    if len({_draw_shapes(own) for own in eqns}) > 1:
        return None
    has_rows = [int(i >= first) for i in range(len(eqn.invars))]
    from_rows = Dependence().run(body, has_rows)
    return AxisLabels(
        [_leading(v, own) for v, own in zip(eqn.invars, has_rows, strict=True)],
        [_leading(v, own) for v, own in zip(eqn.outvars, from_rows, strict=True)],
        shared=tuple(i for i, own in enumerate(from_rows) if not own),
    )


def _draw_shapes(eqn: core.JaxprEqn) -> tuple[Any, ...]:
    """What each random operation inside makes from one key."""
    inside = equations(primitives.callee(eqn))
    draws = (x for x in inside if x.primitive.name in primitives.DRAWING | primitives.SAMPLING)
    return tuple(shape_of(x.outvars[0])[len(shape_of(x.invars[0])) :] for x in draws)


def _attention(eqns: Eqns) -> AxisLabels:
    """Operands that are absent are empty placeholders, and a bias may be shared by all rows."""
    eqn = eqns[0]
    rows = shape_of(eqn.invars[0])[:1]
    operands, results = (
        [_leading(v, shape_of(v)[:1] == rows) for v in atoms] for atoms in (eqn.invars, eqn.outvars)
    )
    return AxisLabels(operands, results)


def _callback(eqns: Eqns) -> AxisLabels:
    """Each `vmap` puts its axis first on all operands and results."""
    eqn, count = eqns[0], callback_vmaps(eqns[0])
    operands, results = ([_leading(v, count) for v in own] for own in (eqn.invars, eqn.outvars))
    return AxisLabels(operands, results)


def _pallas(eqns: Eqns) -> AxisLabels | None:
    # A kernel that was written for its number of rows differs from trace to trace.
    if len({str(eqn.params["jaxpr"]) for eqn in eqns}) > 1:
        return None
    return AxisLabels(*pallas_vmapped_axes(eqns[0]))


def _partitioned(eqns: Eqns) -> AxisLabels | None:
    factors = partitioning_factors(eqns[0])
    return factors and AxisLabels(*factors)


_RULES: dict[str, Callable[[Eqns], AxisLabels | None]] = {
    **dict.fromkeys(primitives.FUSED_ATTENTION, _attention),
    **dict.fromkeys(primitives.CALLBACKS, _callback),
    **dict.fromkeys(primitives.PALLAS, _pallas),
    **dict.fromkeys(primitives.PARTITIONED, _partitioned),
}
